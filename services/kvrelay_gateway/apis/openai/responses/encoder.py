"""Writes a response, and the events of its stream."""

import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator

import msgspec

from kvrelay_gateway.apis.base import Json
from kvrelay_gateway.apis.blocks import Block, BlockEncoder
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.output.reply import Reply

# For each kind of block: the prefix of its id, its events' name, and the field that has its text.
_KINDS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "text": ("msg", "response.output_text", "text"),
    "call": ("fc", "response.function_call_arguments", "arguments"),
    "custom call": ("ctc", "response.custom_tool_call_input", "input"),
}


class ResponsesEncoder(BlockEncoder):
    def __init__(self, settings: Json, save: Callable[[Json], Awaitable[None]] | None) -> None:
        """`settings` are the request's fields that a response repeats."""
        super().__init__()
        self._settings, self._save = settings | {"created_at": int(time.time())}, save
        self._numbers = itertools.count()
        self._has_started = False

    def encode(self, events: Iterable[Json]) -> bytes:
        return super().encode(each | {"sequence_number": next(self._numbers)} for each in events)

    def on_start(self, reply: Reply) -> Iterator[Json]:
        self._has_started = True
        response = self._response(reply, "in_progress")
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def on_open(self, block: Block) -> Iterator[Json]:
        item: Json = _item(block, "in_progress") | ({} if block.name else {"content": []})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.name:
            yield {"type": "response.content_part.added", **_place(block), "part": _part(block)}

    def on_delta(self, block: Block, text: str) -> Json:
        return _text_event(block, "delta") | {"delta": text}

    def on_close(self, block: Block) -> Iterator[Json]:
        named = {"name": block.name} if block.kind == "call" else {}
        yield _text_event(block, "done") | {_KINDS[block.kind][2]: block.text} | named
        if not block.name:
            yield {"type": "response.content_part.done", **_place(block), "part": _part(block)}
        yield {
            "type": "response.output_item.done",
            "output_index": block.index,
            "item": _item(block),
        }

    async def settle(self, reply: Reply) -> None:
        if self._save:
            await self._save(self.body(reply, []))

    def closing_chunk(self, reply: Reply) -> bytes:
        response = self.body(reply, [])
        return self.encode([{"type": f"response.{response['status']}", "response": response}])

    def failure_chunk(self, reply: Reply, error: ApiError) -> bytes:
        opening = [] if self._has_started else list(self.on_start(reply))
        code = "invalid_prompt" if error.status == 400 else "server_error"
        response = self._response(reply, "failed") | {
            "error": {"code": code, "message": str(error)}
        }
        return self.encode([*opening, {"type": "response.failed", "response": response}])

    def body(self, reply: Reply, choices: list[msgspec.Raw]) -> Json:
        prompt, cached, completion = reply.usage()
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": prompt + completion,
        }
        is_cut_short = self.finish.reason == "length"
        return self._response(reply, "incomplete" if is_cut_short else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "usage": usage,
        }

    def _response(self, reply: Reply, status: str) -> Json:
        return {
            "id": reply.id,
            "object": "response",
            "status": status,
            "model": reply.model,
            "system_fingerprint": reply.fingerprint,
            "output": list(map(_item, self.blocks)),
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **self._settings,
        }


def _id(block: Block) -> str:
    return f"{_KINDS[block.kind][0]}_{block.id}"


def _place(block: Block) -> Json:
    place = {"item_id": _id(block), "output_index": block.index}
    return place if block.name else place | {"content_index": 0}


def _text_event(block: Block, stage: str) -> Json:
    event = {"type": f"{_KINDS[block.kind][1]}.{stage}", **_place(block)}
    return event | {"logprobs": []} if block.kind == "text" else event


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _item(block: Block, status: str = "completed") -> Json:
    head = {"id": _id(block), "status": "incomplete" if block.is_cut_short else status}
    if block.kind == "reasoning":
        return head | {"type": "reasoning", "summary": [], "content": [_part(block)]}
    if block.kind == "text":
        return head | {"type": "message", "role": "assistant", "content": [_part(block)]}
    kind = "function_call" if block.kind == "call" else "custom_tool_call"
    call = {"type": kind, "call_id": f"call_{block.id}", "name": block.name}
    return head | call | {_KINDS[block.kind][2]: block.text}

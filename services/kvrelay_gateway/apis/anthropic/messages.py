"""`/v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from kvrelay_gateway.apis.anthropic.request import MessagesBody
from kvrelay_gateway.apis.base import Api, Encoder, Json, new_request_id
from kvrelay_gateway.apis.blocks import Block, BlockEncoder, one_choice
from kvrelay_gateway.apis.body import parse_body
from kvrelay_gateway.apis.tokenize import conversation_tokens
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.input.messages import images_in
from kvrelay_gateway.input.processor import InputProcessor
from kvrelay_gateway.input.request import Request
from kvrelay_gateway.output.reply import Reply

_ERROR_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_FIELD_NAMES = {"prompt": "messages", "stop": "stop_sequences", "response_format": "output_config"}


class Messages(Api):
    def parse(self, raw: bytes, api_key: str | None) -> tuple[Request, Encoder]:
        body = _parse(raw)
        format = body.output_config.format or body.output_format or body.response_format
        body = replace(body, stop=body.stop_sequences or body.stop, response_format=format)
        request = Request(
            id=new_request_id("msg", "_"),
            model=body.model,
            stream=body.stream,
            sampling=one_choice(body.sampling(default_max_tokens=None)),
            constraint=body.constraint(),
            conversation=body.conversation(),
            is_chat=True,
            field_names=_FIELD_NAMES,
        )
        return request, MessagesEncoder()

    def error(self, error: ApiError) -> Json:
        return _error(error)


def count_tokens(inputs: InputProcessor, raw: bytes) -> Json:
    body = _parse(raw)
    inputs.check_model(body.model)
    return {"input_tokens": len(conversation_tokens(inputs, body.conversation()))}


class MessagesEncoder(BlockEncoder):
    def on_start(self, reply: Reply) -> Iterator[Json]:
        opening: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _usage(reply) | {"output_tokens": 0}
        yield {"type": "message_start", "message": _envelope(reply) | opening | {"usage": usage}}

    def on_open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _block(block)}

    def on_delta(self, block: Block, text: str) -> Json:
        if block.kind == "text":
            delta = {"type": "text_delta", "text": text}
        elif block.kind == "reasoning":
            delta = {"type": "thinking_delta", "thinking": text}
        else:
            delta = {"type": "input_json_delta", "partial_json": text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def on_close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": block.id}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def closing_chunk(self, reply: Reply) -> bytes:
        last = {"type": "message_delta", "delta": self._stop(), "usage": _usage(reply)}
        return self.encode([last, {"type": "message_stop"}])

    def failure_chunk(self, reply: Reply, error: ApiError) -> bytes:
        return self.encode([_error(error)])

    def body(self, reply: Reply, choices: list[msgspec.Raw]) -> Json:
        content = {"content": list(map(_block, self.blocks)), "usage": _usage(reply)}
        return _envelope(reply) | content | self._stop()

    def _stop(self) -> Json:
        string = self.finish.stop_string if self.finish.reason == "stop" else None
        reason = "stop_sequence" if string else _STOP_REASONS[self.finish.reason]
        return {"stop_reason": reason, "stop_sequence": string}


def _parse(raw: bytes) -> MessagesBody:
    return parse_body(raw, MessagesBody, lambda body: images_in(body.chat_messages()))


def _envelope(reply: Reply) -> Json:
    names = {"model": reply.model, "system_fingerprint": reply.fingerprint}
    return {"id": reply.id, "type": "message", "role": "assistant"} | names


def _block(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":  # clients keep only a thought that has a signature
        return {"type": "thinking", "thinking": block.text, "signature": block.text and block.id}
    arguments = {}
    with suppress(msgspec.DecodeError, RecursionError):  # if it has just begun, or was cut short
        arguments = msgspec.json.decode(block.text, type=dict[str, Any])
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _usage(reply: Reply) -> Json:
    """Unlike OpenAI's, Anthropic's count of the input leaves out what was cached."""
    prompt, cached, completion = reply.usage()
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": completion,
    }


def _error(error: ApiError) -> Json:
    # Clients shorten a conversation when they see these words.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    kind = _ERROR_TYPES.get(error.status, error.kind)
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}

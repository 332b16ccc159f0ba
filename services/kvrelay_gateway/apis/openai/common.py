"""What the bodies and replies of both routes have in common."""

import time
from abc import abstractmethod
from typing import Any

import msgspec
from msgspec import Struct

from kvrelay_gateway.apis.base import DONE, Encoder, Json, sse_event
from kvrelay_gateway.apis.fields import GenerationFields
from kvrelay_gateway.formats.vocabulary import Vocabulary
from kvrelay_gateway.output.events import (
    Event,
    Finish,
    Start,
    Text,
    Token,
)
from kvrelay_gateway.output.reply import Reply


class StreamOptions(Struct):
    include_usage: bool | None = None


class OpenAiBody(GenerationFields, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_token_origins: bool = False


class OpenAiEncoder(Encoder):
    def __init__(self, kind: str, body: OpenAiBody, *, with_logprobs: bool) -> None:
        self._kind, self._created, self._is_stream = kind, int(time.time()), body.stream
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._with_logprobs, self._with_ids = with_logprobs, body.return_token_ids
        self._with_origins = body.return_token_origins
        self._shows_tokens = self._with_logprobs or self._with_ids or self._with_origins
        # Most chunks of a choice differ only in their text, so the rest is encoded once.
        self._around_text: dict[int, list[bytes]] = {}

    def chunk(self, reply: Reply, index: int, events: list[Event]) -> bytes:
        if not self._shows_tokens and (text := _only_text(events)) is not None:
            if (around := self._around_text.get(index)) is None:
                blank = sse_event(self._envelope(reply, [self.choice(reply, index, [])]))
                around = self._around_text[index] = blank.rsplit(b'""', 1)
            return msgspec.json.encode(text).join(around)
        chunk = self._envelope(reply, [self.choice(reply, index, events)])
        if isinstance(events[0], Start):
            chunk |= self._prompt_ids(reply)
        if reply.is_finished and not self._with_usage:
            chunk["stats"] = reply.stats()
        return sse_event(chunk)

    def closing_chunk(self, reply: Reply) -> bytes:
        return sse_event(self.body(reply, [])) + DONE if self._with_usage else DONE

    def choice(self, reply: Reply, index: int, events: list[Event]) -> Json:
        tokens = [each for each in events if isinstance(each, Token)]
        choice: Json = {"index": index, **self._content(events), "logprobs": None}
        if self._with_logprobs:
            prompt = events[0].scored_prompt if isinstance(events[0], Start) else []
            choice["logprobs"] = self._logprobs(prompt + tokens, reply.vocabulary)
        choice["finish_reason"] = next(
            (x.reason for x in events[-1:] if isinstance(x, Finish)), None
        )
        if self._with_ids:
            choice["token_ids"] = [token.id for token in tokens]
            if isinstance(events[0], Start) and not self._kind.startswith("chat"):
                choice["prompt_token_ids"] = reply.jobs[index].prompt.tolist()
        if self._with_origins:
            choice["token_origins"] = [
                {"origin": token.origin.name.lower(), "text": token.text} for token in tokens
            ]
        return choice

    def body(self, reply: Reply, choices: list[msgspec.Raw]) -> Json:
        prompt, cached, completion = reply.usage()
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        envelope = self._envelope(reply, choices) | (self._prompt_ids(reply) if choices else {})
        return envelope | {"usage": usage, "stats": reply.stats()}

    @abstractmethod
    def _content(self, events: list[Event]) -> Json:
        """Returns the fields of a choice that hold its text."""

    @abstractmethod
    def _logprobs(self, tokens: list[Token], vocabulary: Vocabulary) -> Json: ...

    def _prompt_ids(self, reply: Reply) -> Json:
        """vLLM gives a chat's beside the choices, and a completion's in each."""
        is_wanted = self._with_ids and self._kind.startswith("chat")
        return {"prompt_token_ids": reply.jobs[0].prompt.tolist()} if is_wanted else {}

    def _envelope(self, reply: Reply, choices: list[Any]) -> Json:
        envelope = {
            "id": reply.id,
            "object": self._kind,
            "created": self._created,
            "model": reply.model,
            "system_fingerprint": reply.fingerprint,
            "choices": choices,
        }
        return envelope | {"usage": None} if self._with_usage else envelope


def _only_text(events: list[Event]) -> str | None:
    """Returns their text, if they are nothing but text and tokens."""
    text = ""
    for event in events:
        if type(event) is Text:
            text += event.text
        elif type(event) is not Token:
            return None
    return text

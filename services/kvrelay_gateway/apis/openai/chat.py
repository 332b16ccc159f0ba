"""`/v1/chat/completions`."""

import secrets
from itertools import groupby
from typing import Any

from msgspec import field

from kvrelay_gateway.apis.base import Api, Encoder, Json, new_request_id
from kvrelay_gateway.apis.body import parse_body, pick
from kvrelay_gateway.apis.openai.common import OpenAiBody, OpenAiEncoder
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.formats.vocabulary import Vocabulary
from kvrelay_gateway.input.messages import (
    Conversation,
    Effort,
    Messages,
    ToolChoice,
    Tools,
    images_in,
)
from kvrelay_gateway.input.request import NonNegative, Request, TopLogprobs
from kvrelay_gateway.output.events import (
    CallArguments,
    CallStart,
    Event,
    Reasoning,
    Start,
    Token,
    joined,
)


class ChatBody(OpenAiBody, kw_only=True):
    messages: Messages
    tools: Tools = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: NonNegative | None = None
    include_reasoning: bool = True


class ChatCompletions(Api):
    def parse(self, raw: bytes, api_key: str | None) -> tuple[Request, Encoder]:
        body = parse_body(raw, ChatBody, lambda body: images_in(body.messages))
        if body.top_logprobs and not body.logprobs:
            raise bad_field("top_logprobs", "needs logprobs to be true")
        request = Request(
            id=new_request_id("chatcmpl"),
            model=body.model,
            stream=body.stream,
            sampling=body.sampling(default_max_tokens=None),
            constraint=body.constraint(),
            conversation=pick(Conversation, body),
            is_chat=True,
            top_logprobs=body.top_logprobs if body.logprobs else None,
            field_names={"prompt": "messages"},
        )
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return request, ChatEncoder(kind, body, with_logprobs=body.logprobs)


class ChatEncoder(OpenAiEncoder):
    def _content(self, events: list[Event]) -> Json:
        text, calls = joined(events), self._calls(events)
        message: Json = {"role": "assistant"} if events and isinstance(events[0], Start) else {}
        message["content"] = None if calls and not text else text
        if thought := joined(events, Reasoning):
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = calls
        return {"delta" if self._is_stream else "message": message}

    def _calls(self, events: list[Event]) -> list[Json]:
        """Only a call's first chunk has its id and name."""
        starts = {each.number: each for each in events if isinstance(each, CallStart)}
        pieces = (each for each in events if isinstance(each, CallArguments))
        calls = []
        for number, arguments in groupby(pieces, key=lambda piece: piece.number):
            text = "".join(piece.text for piece in arguments)
            call: Json = {"index": number} if self._is_stream else {}
            if not (start := starts.get(number)):
                calls.append(call | {"function": {"arguments": text}})
                continue
            kind, field = ("custom", "input") if start.is_custom else ("function", "arguments")
            call |= {"id": f"call_{secrets.token_hex(12)}", "type": kind}
            calls.append(call | {kind: {"name": start.name, field: text}})
        return calls

    def _logprobs(self, tokens: list[Token], vocabulary: Vocabulary) -> Json:
        def entry(token: int, logprob: float) -> Json:
            label, data = vocabulary.label(token), vocabulary.bytes_of(token)
            return {"token": label, "logprob": logprob, "bytes": list(data)}

        content = [
            entry(token.id, logprob.value) | {"top_logprobs": [entry(*x) for x in logprob.top]}
            for token in tokens
            if (logprob := token.logprob)
        ]
        return {"content": content, "refusal": None}

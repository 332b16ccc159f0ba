"""Any OpenAI-compatible API. Roles and images use its chat route, and all else its completions."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvrelay.kvcache.hashing import common_length
from kvrelay.lang.backends.base import Backend, Completion, OnPiece, Usage
from kvrelay.lang.choices import Scored
from kvrelay.lang.errors import BackendError, UnsupportedError
from kvrelay.lang.settings import Chosen
from kvrelay.lang.transcript import Transcript

Json = dict[str, Any]

_STANDARD = {
    "max_tokens",
    "n",
    "stop",
    "temperature",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "seed",
}
# Servers that own their models under these names take vLLM's further fields.
_EXTENDED_OWNERS = "kvrelay", "vllm"
_EXTENDED = {"min_tokens", "stop_token_ids", "top_k", "min_p", "repetition_penalty", "ignore_eos"}


class OpenAI(Backend):
    def __init__(
        self,
        model_name: str,
        is_chat_model: bool | None = None,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        max_retries: int = 4,
        timeout: float = 600,
    ) -> None:
        """`is_chat_model` holds every program to one of the two routes."""
        # Every process of a server imports this module too, and aiohttp is slow to import.
        from kvrelay.lang.backends.http import Http

        self.model_name, self._is_chat_model = model_name, is_chat_model
        base_url = base_url or os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1")
        self._http = Http(
            base_url, api_key or os.environ.get("OPENAI_API_KEY"), max_retries, timeout
        )
        self._is_extended: bool | None = None

    async def generate(
        self, transcript: Transcript, settings: Chosen, on_piece: OnPiece | None
    ) -> Completion:
        is_chat = self._uses_chat(transcript)
        body = {"model": self.model_name} | await self._fields(settings, is_chat)
        body |= await self._messages(transcript) if is_chat else {"prompt": transcript.text}
        path = "/chat/completions" if is_chat else "/completions"
        reply = await (
            self._stream(path, body, on_piece) if on_piece else self._http.call(path, body)
        )
        choices, usage = reply["choices"], _usage(reply)
        meta_info = {
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "finish_reason": {"type": choices[0]["finish_reason"]},
        }
        has_ended = all(each["finish_reason"] == "stop" for each in choices)
        return Completion(list(map(_text, choices)), has_ended, usage, meta_info)

    async def score(
        self, transcript: Transcript, choices: Sequence[str]
    ) -> tuple[list[Scored], Usage]:
        if self._uses_chat(transcript):
            raise UnsupportedError("select needs prompt logprobs, which a chat API does not give")
        text = transcript.text
        (own, *whole), usage = await self._echo([text, *(text + choice for choice in choices)])
        labels = [[label for *_, label in each] for each in (own, *whole)]
        shared = (common_length(labels[0], each) for each in labels[1:])
        return [
            each[min(start, len(each) - 1) :] for each, start in zip(whole, shared, strict=True)
        ], usage

    async def score_alone(self, scored: list[Scored]) -> tuple[list[Scored], Usage]:
        raise UnsupportedError("unconditional scores need token ids, which this API does not give")

    async def nearest_prompt(self, transcript: Transcript) -> Transcript:
        if transcript.is_chat and self._uses_chat(transcript) and not await self._extends():
            return replace(transcript, content="")
        return transcript

    def _uses_chat(self, transcript: Transcript) -> bool:
        if self._is_chat_model is None:
            return transcript.is_chat or bool(transcript.pictures)
        if transcript.pictures and not self._is_chat_model:
            raise UnsupportedError("image needs a chat model, since completions take only text")
        return self._is_chat_model

    async def _extends(self) -> bool:
        if self._is_extended is None:
            try:
                models = (await self._http.call("/models"))["data"]
            except BackendError as error:
                if error.status not in (403, 404, 405):
                    raise
                models = []
            self._is_extended = any(each.get("owned_by") in _EXTENDED_OWNERS for each in models)
        return self._is_extended

    async def _fields(self, settings: Chosen, is_chat: bool) -> Json:
        fields: Json = {}
        for name, value in settings.items():
            if name in _STANDARD:
                fields |= {name: value} if value != [] else {}
            elif not value or (name, value) == ("top_k", -1):
                continue
            elif name == "json_schema" and (is_chat or await self._extends()):
                schema = json.loads(value) if isinstance(value, str) else value
                fields["response_format"] = {
                    "type": "json_schema",
                    "json_schema": {"name": "reply", "schema": schema},
                }
            elif name in ("regex", *_EXTENDED) and await self._extends():
                fields |= (
                    {"structured_outputs": {"regex": value}} if name == "regex" else {name: value}
                )
            else:
                what = "regex, and so dtype," if name == "regex" else name
                raise UnsupportedError(f"{what} is not part of this API")
        return fields

    async def _messages(self, transcript: Transcript) -> Json:
        fields: Json = {"messages": transcript.all_messages()}
        if not transcript.is_chat or (transcript.speaker == "assistant" and not transcript.content):
            return fields
        if not transcript.content or not await self._extends():
            raise UnsupportedError(
                "a chat API can only write a whole assistant message. With num_api_spec_tokens, "
                "text may come before gen, if the model is told to write it and does"
            )
        return fields | {"continue_final_message": True, "add_generation_prompt": False}

    async def _stream(self, path: str, body: Json, on_piece: OnPiece) -> Json:
        """Returns the reply as if it had come whole."""
        choice: Json = {"text": "", "finish_reason": None}
        reply: Json = {"choices": [choice]}
        async for event in self._http.events(
            path, body | {"stream": True, "stream_options": {"include_usage": True}}
        ):
            reply["usage"] = event.get("usage") or reply.get("usage")
            for each in event["choices"]:
                on_piece(piece := _text(each))
                choice["text"] += piece
                choice["finish_reason"] = each.get("finish_reason") or choice["finish_reason"]
        return reply

    async def _echo(self, prompts: list[str]) -> tuple[list[Scored], Usage]:
        body = {
            "model": self.model_name,
            "prompt": prompts,
            "max_tokens": 0,
            "echo": True,
            "logprobs": 0,
        }
        reply = await self._http.call("/completions", body)
        tables = [
            each.get("logprobs")
            for each in sorted(reply["choices"], key=lambda each: each.get("index", 0))
        ]
        if not all(table and table.get("tokens") for table in tables):
            raise UnsupportedError("select needs prompt logprobs, which this API did not give")
        pairs = (zip(table["token_logprobs"], table["tokens"], strict=True) for table in tables)
        return [[[logprob, None, label] for logprob, label in each] for each in pairs], _usage(
            reply
        )


def _text(choice: Json) -> str:
    message = choice.get("message") or choice.get("delta") or {}
    return choice.get("text") or message.get("content") or ""


def _usage(reply: Json) -> Usage:
    usage = reply.get("usage") or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Usage(1, usage.get("prompt_tokens", 0), cached, usage.get("completion_tokens", 0))

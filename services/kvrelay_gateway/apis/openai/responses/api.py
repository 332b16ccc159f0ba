"""`/v1/responses`, and the routes that read and delete a stored response."""

import asyncio
from functools import partial

import msgspec
from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from kvrelay_gateway.apis.base import Api, Encoder, Json, new_request_id
from kvrelay_gateway.apis.blocks import one_choice
from kvrelay_gateway.apis.body import parse_body
from kvrelay_gateway.apis.openai.responses.encoder import ResponsesEncoder
from kvrelay_gateway.apis.openai.responses.request import Item, ResponsesBody, as_messages
from kvrelay_gateway.apis.openai.responses.store import ResponseStore
from kvrelay_gateway.apis.sending import json_response
from kvrelay_gateway.errors import ApiError, bad_field
from kvrelay_gateway.input.messages import ChatMessage, images_in
from kvrelay_gateway.input.request import Request

_REPEATED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "store"),
    *("previous_response_id", "temperature", "text", "tool_choice", "top_p"),
)
_FIELD_NAMES = {"prompt": "input", "messages": "input", "response_format": "text"}


class _Stored(Struct):
    history: msgspec.Raw  # the messages before the response, without any instructions
    response: msgspec.Raw


class _Output(Struct):
    output: list[Item]


class Responses(Api):
    def __init__(self, store: ResponseStore) -> None:
        self._store, self._loop = store, asyncio.get_running_loop()

    def parse(self, raw: bytes, api_key: str | None) -> tuple[Request, Encoder]:
        body = parse_body(raw, ResponsesBody, lambda body: images_in(body.chat_messages()))
        if "message.output_text.logprobs" in body.include:
            raise bad_field("include", "logprobs are given by /v1/chat/completions, and not here")
        history = self._history(body.previous_response_id, api_key) + body.chat_messages()
        fields = replace(body, max_tokens=body.max_output_tokens, response_format=body.format())
        # These are kept until the end, so they are kept as JSON, whose size is known.
        settings = {name: _encoded(getattr(body, name)) for name in _REPEATED}
        settings["tools"] = _encoded([each for each in body.tools if not each.is_hosted])
        kept = _encoded(history if body.store else [])
        request = Request(
            id=new_request_id("resp", "_"),
            model=body.model,
            stream=body.stream,
            sampling=one_choice(fields.sampling(default_max_tokens=None)),
            constraint=fields.constraint(),
            conversation=body.conversation(history),
            is_chat=True,
            field_names=_FIELD_NAMES,
            encoder_bytes=len(kept) + sum(map(len, settings.values())),
        )
        save = partial(self._save, api_key, kept) if body.store else None
        return request, ResponsesEncoder(settings, save)

    async def retrieve(self, id: str, api_key: str | None) -> web.Response:
        if not (data := await self._store.load(api_key, id)):
            raise _not_found(id)
        return json_response(msgspec.json.decode(data, type=_Stored).response)

    async def delete(self, id: str, api_key: str | None) -> web.Response:
        if not await self._store.delete(api_key, id):
            raise _not_found(id)
        return json_response({"id": id, "object": "response", "deleted": True})

    def _history(self, id: str | None, api_key: str | None) -> list[ChatMessage]:
        """It runs on a body's thread, and the store belongs to the event loop."""
        if id is None:
            return []
        data = asyncio.run_coroutine_threadsafe(self._store.load(api_key, id), self._loop).result()
        if not data:
            raise _not_found(id, "previous_response_id")
        stored = msgspec.json.decode(data, type=_Stored)
        reply = as_messages(msgspec.json.decode(stored.response, type=_Output).output)
        return msgspec.json.decode(stored.history, type=list[ChatMessage]) + reply

    async def _save(self, api_key: str | None, history: msgspec.Raw, response: Json) -> None:
        data = msgspec.json.encode(_Stored(history, _encoded(response)))
        await self._store.save(api_key, response["id"], data)


def _encoded(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def _not_found(id: str, field: str | None = None) -> ApiError:
    problem = f"response {id!r:.100} is not stored for this key; it may have expired"
    code = "previous_response_not_found" if field else None
    return ApiError(404, f"{field}: {problem}" if field else problem, param=field, code=code)

"""Sends a reply: as one JSON body, or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from kvrelay_gateway.api.shapes import Shaper
from kvrelay_gateway.choice import Delta
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.reply import Reply

EVENT_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would hold tokens back
}


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )


async def send_whole(reply: Reply, shaper: Shaper) -> web.Response:
    joined: dict[int, Delta] = {}
    async for delta, _ in reply.deltas():
        if delta.is_first:
            joined[delta.index] = delta
        else:
            joined[delta.index].extend(delta)
    usage, stats = reply.usage(), reply.stats()
    choices = []
    for index in sorted(joined):
        choices.append(msgspec.Raw(msgspec.json.encode(shaper.choice(joined.pop(index)))))
        await asyncio.sleep(0)  # a large batch with logprobs must not stall other streams
    response = json_response(shaper.envelope(choices, usage=usage, stats=stats))
    response.headers["X-Request-Id"] = shaper.id
    return response


async def send_stream(
    request: web.Request, reply: Reply, shaper: Shaper, *, include_usage: bool
) -> web.StreamResponse:
    async def chunks() -> AsyncIterator[Any]:
        async for delta, is_last in reply.deltas():
            chunk = shaper.envelope([shaper.choice(delta)])
            if is_last and not include_usage:
                chunk["stats"] = reply.stats()
            yield chunk
        if include_usage:
            yield shaper.envelope([], usage=reply.usage(), stats=reply.stats())

    return await send_events(request, shaper.id, chunks())


async def send_events(
    request: web.Request, id: str, events: AsyncIterator[Any]
) -> web.StreamResponse:
    response = web.StreamResponse(headers=EVENT_STREAM_HEADERS | {"X-Request-Id": id})
    with suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        try:
            async for event in events:
                await response.write(_event(event))
        except ApiError as error:
            await response.write(_event(error.body()))
        await response.write_eof(b"data: [DONE]\n\n")
    return response


def _event(body: Any) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"

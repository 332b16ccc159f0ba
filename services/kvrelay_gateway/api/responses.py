"""Sends a reply: as one JSON body, or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
from aiohttp import HttpVersion11, web

from kvrelay_gateway.api.outbox import OUTBOX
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
    # Most chunks of a choice differ only in their text, so the rest is encoded once.
    around_text: dict[int, list[bytes]] = {}

    def send(delta: Delta, is_last: bool) -> None:
        if shaper.shows_only_text(delta):
            if (around := around_text.get(delta.index)) is None:
                blank = _event(shaper.envelope([shaper.choice(Delta(delta.index, False))]))
                around = around_text[delta.index] = blank.rsplit(b'""', 1)
            write(msgspec.json.encode("".join(delta.texts)).join(around))
        elif is_last and not include_usage:
            write(_event(shaper.envelope([shaper.choice(delta)], stats=reply.stats())))
        else:
            write(_event(shaper.envelope([shaper.choice(delta)])))

    outbox = request.app[OUTBOX]
    async with event_stream(request, shaper.id) as response:
        write = outbox.writer(request, response)
        try:
            await reply.relay(send)
            if include_usage:
                write(_event(shaper.envelope([], usage=reply.usage(), stats=reply.stats())))
        finally:
            outbox.flush()
    return response


async def send_events(
    request: web.Request, id: str, events: AsyncIterator[Any]
) -> web.StreamResponse:
    async with event_stream(request, id) as response:
        async for event in events:
            await response.write(_event(event))
    return response


@asynccontextmanager
async def event_stream(request: web.Request, id: str) -> AsyncIterator[web.StreamResponse]:
    response = web.StreamResponse(headers=EVENT_STREAM_HEADERS | {"X-Request-Id": id})
    if request.version < HttpVersion11:  # only closing can end it, whatever the client asked for
        response.force_close()
    with suppress(ConnectionError):  # the client has left, as the block below will find too
        await response.prepare(request)
    with suppress(ConnectionError):
        try:
            yield response
        except ApiError as error:
            await response.write(_event(error.body()))
        await response.write_eof(b"data: [DONE]\n\n")


def _event(body: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)

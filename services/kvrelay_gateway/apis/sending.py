"""Sends a reply: as one JSON body, or as server-sent events."""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from kvrelay_gateway.apis.base import Encoder
from kvrelay_gateway.apis.sse import SSE_WRITER, SseStream, event_stream
from kvrelay_gateway.budget import Hold
from kvrelay_gateway.errors import ApiError, internal_error
from kvrelay_gateway.limits import SMALL_BYTES
from kvrelay_gateway.output.events import Event, Finish
from kvrelay_gateway.output.reply import Reply

logger = logging.getLogger(__name__)


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )


async def send_whole(reply: Reply, encoder: Encoder, hold: Hold) -> web.Response:
    """`hold` grows with the events that are gathered."""
    events: defaultdict[int, list[Event]] = defaultdict(list)
    event_bytes = reply.event_bytes

    def gather(index: int, latest: list[Event]) -> None:
        hold.resize(hold.size + len(latest) * event_bytes)
        events[index] += latest

    await reply.consume(gather)
    choices = []
    for index in sorted(events):
        choice = encoder.choice(reply, index, events.pop(index))
        choices.append(msgspec.Raw(msgspec.json.encode(choice)))
        await asyncio.sleep(0)  # a large batch with logprobs must not stall other streams
    await encoder.settle(reply)
    return json_response(encoder.body(reply, choices))


async def send_stream(
    request: web.Request, reply: Reply, encoder: Encoder, hold: Hold
) -> web.StreamResponse:
    """While the client is behind, each choice's events wait to go as one chunk.

    `hold` covers those, and what is unread. If it cannot grow, the connection is closed, since the
    client would not get to read an error.
    """
    transport = request.transport
    unread_bytes = transport.get_write_buffer_size if transport else int
    waiting: dict[int, list[Event]] = {}
    num_waiting = 0

    def charge(unsent_bytes: int = 0) -> None:
        try:
            hold.resize(unsent_bytes + unread_bytes() + num_waiting * reply.event_bytes)
        except ApiError:
            waiting.clear()
            if transport:
                transport.abort()
            raise

    def send(index: int, events: list[Event]) -> None:
        nonlocal num_waiting
        if index in waiting:
            num_waiting -= len(waiting[index])
            waiting[index] += events
            events = waiting.pop(index)
        is_behind = unread_bytes() > SMALL_BYTES
        # The reply's last events wait too, to share a write with the end of the response.
        must_wait = reply.is_finished if type(events[-1]) is Finish else is_behind
        if must_wait:
            waiting[index] = events
            num_waiting += len(events)
        else:
            stream.write(encoder.chunk(reply, index, events))
        if is_behind or hold.size:
            charge()

    def send_waiting() -> None:
        nonlocal num_waiting
        for index, events in waiting.items():
            stream.write(encoder.chunk(reply, index, events))
        waiting.clear()
        num_waiting = 0

    def fail(error: ApiError) -> None:
        reply.error = error
        send_waiting()
        stream.write(encoder.failure_chunk(reply, error))

    async with event_stream(request) as response:
        stream = SseStream(request.app[SSE_WRITER], request, response)
        try:
            await reply.consume(send)
            send_waiting()
            await encoder.settle(reply)
            stream.write(encoder.closing_chunk(reply))
        except ApiError as error:
            fail(error)
        except Exception:  # the status has been sent, so only an event can tell the client
            logger.exception("%s: the request failed", reply.id)
            waiting.clear()
            fail(internal_error())
        last = stream.take()
        with suppress(ApiError):
            charge(len(last))
            await response.write_eof(last)
    return response

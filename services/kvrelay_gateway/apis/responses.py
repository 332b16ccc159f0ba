"""Sends a reply: as one JSON body, or as server-sent events."""

import asyncio
from collections import defaultdict
from typing import Any

import msgspec
from aiohttp import web

from kvrelay_gateway.apis.base import Api, Encoder
from kvrelay_gateway.apis.sse import SSE_WRITER, event_stream
from kvrelay_gateway.output.events import Event, Finish
from kvrelay_gateway.output.reply import Reply

# While a client has more than this left to read, each choice's events wait to go as one chunk.
# SGLang's chunks each repeat all before them, so a chunk for every token could take gigabytes.
MAX_UNREAD_BYTES = 2**20


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )


async def send_whole(reply: Reply, encoder: Encoder) -> web.Response:
    events: defaultdict[int, list[Event]] = defaultdict(list)
    await reply.consume(lambda index, latest: events[index].extend(latest))
    choices = []
    for index in sorted(events):
        choice = encoder.choice(reply, index, events.pop(index))
        choices.append(msgspec.Raw(msgspec.json.encode(choice)))
        await asyncio.sleep(0)  # a large batch with logprobs must not stall other streams
    response = json_response(encoder.body(reply, choices))
    response.headers["X-Request-Id"] = reply.id
    return response


async def send_stream(
    request: web.Request, reply: Reply, api: Api, encoder: Encoder
) -> web.StreamResponse:
    sse, transport = request.app[SSE_WRITER], request.transport
    held: dict[int, list[Event]] = {}

    def send(index: int, events: list[Event]) -> None:
        if index in held:
            held[index] += events
            events = held.pop(index)
        is_behind = transport and transport.get_write_buffer_size() > MAX_UNREAD_BYTES
        if is_behind and type(events[-1]) is not Finish:
            held[index] = events
        else:
            write(encoder.chunk(reply, index, events))

    async with event_stream(request, reply.id, api.error) as response:
        write = sse.writer(request, response)
        try:
            await reply.consume(send)
            write(encoder.closing_chunk(reply))
        finally:
            for index, events in held.items():
                write(encoder.chunk(reply, index, events))
            sse.flush()
    return response

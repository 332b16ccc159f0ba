"""Writes the streams' events once a turn of the event loop.

A step gives each of hundreds of streams a token. Waking a task for each would cost as much as the
write itself, and aiohttp writes only from a task. So events go to the transports from here. Those
of one stream share a write, which is how a gateway that has fallen behind catches up.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import HttpVersion11, hdrs, web

EVENT_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would hold tokens back
}


class SseWriter:
    def __init__(self) -> None:
        self.unsent: list[SseStream] = []

    def flush(self) -> None:
        """It never waits: what a slow client has not read stays in its transport."""
        for stream in self.unsent:
            data, transport = stream.take(), stream.transport
            if data and not transport.is_closing():  # an empty chunk would end the response
                transport.write(b"%x\r\n%b\r\n" % (len(data), data) if stream.is_chunked else data)
        self.unsent.clear()


class SseStream:
    __slots__ = "_pieces", "_writer", "is_chunked", "transport"

    def __init__(
        self, writer: SseWriter, request: web.Request, response: web.StreamResponse
    ) -> None:
        """`response` must be prepared. Other writes to it must follow a `flush` or a `take`."""
        if request.transport is None:
            raise ConnectionResetError
        self.transport = request.transport
        self.is_chunked = hdrs.TRANSFER_ENCODING in response.headers  # not in nginx's HTTP/1.0
        self._writer = writer
        self._pieces: list[bytes] = []

    def write(self, data: bytes) -> None:
        if not self._pieces:
            if not self._writer.unsent:
                asyncio.get_running_loop().call_soon(self._writer.flush)
            self._writer.unsent.append(self)
        self._pieces.append(data)

    def take(self) -> bytes:
        """Returns what has yet to be sent, which the caller must then send."""
        data = b"".join(self._pieces)
        self._pieces.clear()
        return data


SSE_WRITER = web.AppKey("sse_writer", SseWriter)


@asynccontextmanager
async def event_stream(request: web.Request) -> AsyncIterator[web.StreamResponse]:
    response = web.StreamResponse(headers=EVENT_STREAM_HEADERS)
    if request.version < HttpVersion11:  # only closing can end it, whatever the client asked for
        response.force_close()
    with suppress(ConnectionError):  # the client has left, as the block below will find too
        await response.prepare(request)
    with suppress(ConnectionError):
        yield response
        await response.write_eof()

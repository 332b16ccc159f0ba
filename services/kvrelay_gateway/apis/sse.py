"""Writes the streams' events once a turn of the event loop.

A step gives each of hundreds of streams a token. Waking a task for each would cost as much as the
write itself, and aiohttp writes only from a task. So events go to the transports from here. Those
of one stream share a write, which is how a gateway that has fallen behind catches up.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from aiohttp import HttpVersion11, hdrs, web

EVENT_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would hold tokens back
}


class SseWriter:
    def __init__(self) -> None:
        # For each stream, whether it is chunked, and its pieces.
        self._unsent: dict[asyncio.Transport, tuple[bool, list[bytes]]] = {}

    def writer(self, request: web.Request, response: web.StreamResponse) -> Callable[[bytes], None]:
        """`response` must be prepared. Other writes to it must follow a `flush` or a `take`."""
        transport, unsent = request.transport, self._unsent
        if transport is None:
            raise ConnectionResetError
        is_chunked = hdrs.TRANSFER_ENCODING in response.headers  # not in nginx's HTTP/1.0
        pieces: list[bytes] = []
        stream = is_chunked, pieces

        def write(data: bytes) -> None:
            if not pieces:
                if not unsent:
                    asyncio.get_running_loop().call_soon(self.flush)
                unsent[transport] = stream
            pieces.append(data)

        return write

    def take(self, request: web.Request) -> bytes:
        """Returns what a stream has yet to send, for the caller to end its response with."""
        stream = self._unsent.pop(request.transport, None) if request.transport else None
        return b"".join(stream[1]) if stream else b""

    def flush(self) -> None:
        """It never waits: what a slow client has not read stays in its transport."""
        for transport, (is_chunked, pieces) in self._unsent.items():
            data = b"".join(pieces)
            pieces.clear()
            if data and not transport.is_closing():  # an empty chunk would end the response
                transport.write(b"%x\r\n%b\r\n" % (len(data), data) if is_chunked else data)
        self._unsent.clear()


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

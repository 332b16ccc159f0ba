"""Writes the streams' events once a turn of the event loop.

A step gives each of hundreds of streams a token. Waking a task for each would cost as much as the
write itself, and aiohttp writes only from a task. So events go to the transports from here. Those
of one stream share a write, which is how a gateway that has fallen behind catches up.
"""

import asyncio
from collections.abc import Callable

from aiohttp import hdrs, web


class Outbox:
    def __init__(self) -> None:
        self._unsent: dict[asyncio.Transport, list[bytes]] = {}

    def writer(self, request: web.Request, response: web.StreamResponse) -> Callable[[bytes], None]:
        """`response` must be prepared, and be written to by other means only after a `flush`."""
        transport, unsent = request.transport, self._unsent
        if transport is None:
            raise ConnectionResetError
        is_chunked = hdrs.TRANSFER_ENCODING in response.headers  # not in nginx's HTTP/1.0

        def write(data: bytes) -> None:
            if not unsent:
                asyncio.get_running_loop().call_soon(self.flush)
            framed = b"%x\r\n%b\r\n" % (len(data), data) if is_chunked else data
            unsent.setdefault(transport, []).append(framed)

        return write

    def flush(self) -> None:
        """It never waits: what a slow client has not read stays in its transport."""
        for transport, pieces in self._unsent.items():
            if not transport.is_closing():
                transport.write(b"".join(pieces))
        self._unsent.clear()


OUTBOX = web.AppKey("outbox", Outbox)

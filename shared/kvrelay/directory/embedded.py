"""The directory that lives inside a gateway: workers announce themselves straight to it.

Its index is that gateway's own mirror, which each worker feeds over the connection that the gateway
opens to it. So it never has to carry a feed.
"""

import asyncio
from collections.abc import Callable

from kvrelay.directory import Mirror
from kvrelay.directory.feed import CacheFeed
from kvrelay.net.addresses import LOOPBACK
from kvrelay.net.auth import NO_SECRET, Credentials
from kvrelay.net.sockets import SocketManager
from kvrelay.protocol.messages import Announce, Message, Peer, PeerGone

ANNOUNCE_SECONDS = 0.25


class EmbeddedDirectory:
    def __init__(
        self, credentials: Credentials, *, endpoint: str = "", listening_fd: int = -1
    ) -> None:
        """Workers need the `endpoint`, and the gateway the socket that listens there."""
        self._credentials, self._endpoint, self._listening_fd = credentials, endpoint, listening_fd

    async def advertise(self, worker: Announce, feed: CacheFeed) -> None:
        await announce_forever(self._endpoint, worker, self._credentials)

    async def watch(self, mirror: Mirror) -> None:
        await watch_forever(self._listening_fd, mirror.meet, self._credentials)


async def announce_forever(
    endpoint: str, worker: Announce, credentials: Credentials = NO_SECRET
) -> None:
    """Repeats the announcement, so that a restarted gateway finds the worker again."""
    sockets = SocketManager(lambda *_: None, credentials)
    try:
        while True:
            sockets.send(endpoint, worker)
            await asyncio.sleep(ANNOUNCE_SECONDS)
    finally:
        sockets.close()


async def watch_forever(
    listening_fd: int, on_worker: Callable[[Announce], None], credentials: Credentials = NO_SECRET
) -> None:
    """Calls `on_worker` for every announcement, repeats included."""

    def receive(peer: Peer, message: Message | PeerGone, payload: memoryview | None) -> None:
        if isinstance(message, Announce):
            on_worker(message)

    sockets = SocketManager(receive, credentials)
    try:
        sockets.listen(LOOPBACK, listening_fd)
        await asyncio.Future()
    finally:
        sockets.close()

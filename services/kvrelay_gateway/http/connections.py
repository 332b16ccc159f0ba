"""Accepts connections, up to a limit, and closes those that stall.

asyncio's own server accepts until the process has no descriptor left, and then can do nothing else.
"""

import asyncio
import logging
import resource
import socket
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aiohttp import web

from kvrelay_gateway import limits

logger = logging.getLogger(__name__)

LISTEN_BACKLOG = 4096
SPARE_DESCRIPTORS = 1024  # for workers, Redis and grammar checks
# At the limit, a connection that has been idle this long makes way for a new one.
GRACE_SECONDS = 0.25
WARN_AGAIN_SECONDS = 60

# It is given the status and the kind of a request that could not be parsed.
OnMalformed = Callable[[int, str], None]


def connection_limit(max_queued_requests: int) -> int:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    usable = descriptors - min(SPARE_DESCRIPTORS, descriptors // 4)
    return min(usable, 2 * max_queued_requests + limits.UNQUEUED_CONNECTIONS)


class Listener:
    def __init__(
        self, listening: socket.socket, server: web.Server, limit: int, on_malformed: OnMalformed
    ) -> None:
        self.server, self.on_malformed = server, on_malformed
        self.num_open = 0
        self.idle: OrderedDict[Connection, float] = OrderedDict()  # and since when, oldest first
        self._socket, self._limit = listening, limit
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[object]] = set()
        self._pause: asyncio.TimerHandle | None = None
        self._warned_at = -float("inf")

    def start(self) -> None:
        self._socket.listen(LISTEN_BACKLOG)
        self._socket.setblocking(False)
        self._watch()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _watch(self) -> None:
        self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        if self.num_open >= self._limit:
            self._make_room(f"{self._limit} connections are open, which is the limit")
        while self.num_open < self._limit:
            try:
                accepted, _ = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._make_room(f"cannot accept a connection: {error.strerror}")
                return
            # The kernel ends a connection whose peer takes none of what is sent for this long.
            stall_ms = 1000 * limits.STALLED_READER_SECONDS
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall_ms)
            self.num_open += 1
            opening = self._loop.connect_accepted_socket(lambda: Connection(self), accepted)
            self._opening.add(task := asyncio.create_task(opening))
            task.add_done_callback(self._opening.discard)

    def _make_room(self, problem: str) -> None:
        """Closes the connection that has been idle longest, or else stops accepting for a while."""
        now = time.monotonic()
        if now - self._warned_at > WARN_AGAIN_SECONDS:
            self._warned_at = now
            logger.warning("%s; closing idle ones", problem)
        oldest = next(iter(self.idle), None)
        if oldest and now - self.idle[oldest] >= GRACE_SECONDS:
            oldest.abort()
        else:
            self._loop.remove_reader(self._socket)
            self._pause = self._loop.call_later(GRACE_SECONDS / 4, self._watch)


class Connection(web.RequestHandler):
    """It is idle except while a route has a request from it."""

    def __init__(self, listener: Listener) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(listener.server, loop=loop, access_log=None)  # type: ignore[arg-type]
        self._listener = listener
        self._header_deadline: asyncio.TimerHandle | None = None
        self._socket: asyncio.Transport | None = None  # aiohttp forgets it before it has closed

    @contextmanager
    def serving(self) -> Iterator[None]:
        self._stop_idling()
        try:
            yield
        finally:
            if self._socket:
                self._listener.idle[self] = time.monotonic()

    def abort(self) -> None:
        self._stop_idling()
        if self._socket:
            self._socket.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket, self._listener.idle[self] = self.transport, time.monotonic()
        self._await_headers()

    def data_received(self, data: bytes) -> None:
        if data and self in self._listener.idle:
            self._await_headers()
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._socket = None
        self._listener.num_open -= 1
        self._stop_idling()
        super().connection_lost(exc)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp would log a traceback that quotes the request, and so perhaps its key."""
        self._listener.on_malformed(status, type(exc).__name__)
        response = web.Response(status=status, text=message)
        response.force_close()
        return response

    def _await_headers(self) -> None:
        if not self._header_deadline:
            loop = asyncio.get_running_loop()
            self._header_deadline = loop.call_later(limits.HEADER_SECONDS, self.abort)

    def _stop_idling(self) -> None:
        self._listener.idle.pop(self, None)
        if self._header_deadline:
            self._header_deadline.cancel()
            self._header_deadline = None

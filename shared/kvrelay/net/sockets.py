"""A service's ZeroMQ sockets: one that listens, and one for each peer that it dials.

ZeroMQ hides reconnections, and messages can be lost across one. Here a connection is a session
instead: it delivers everything in order until it ends, and its end is reported as `PeerGone`.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from kvrelay.net.addresses import join_address
from kvrelay.net.auth import NO_SECRET, Credentials, answer_handshakes
from kvrelay.net.connection import Connection
from kvrelay.protocol.messages import MAX_FRAME_BYTES, Message, Peer, PeerGone, decode, encode

logger = logging.getLogger(__name__)

Receiver = Callable[[Peer, Message | PeerGone, memoryview | None], None]

MAX_SOCKETS = 2**14  # each dialled peer takes three, and ZeroMQ's own limit is 1,023
_REFUSED_HANDSHAKES = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL


class _Dialled(NamedTuple):
    connection: Connection
    monitor: zmq.asyncio.Socket
    watching: asyncio.Task[None]


class SocketManager:
    """It belongs to one event loop. Sending never blocks, so senders bound what is in flight."""

    def __init__(
        self,
        receiver: Receiver,
        credentials: Credentials = NO_SECRET,
        patience: float = 10.0,
        threads: int = 1,
    ) -> None:
        """A connection ends if the peer's process or host is unresponsive for `patience` s.

        ZeroMQ spreads the connections over `threads` threads of its own.
        """
        self.dropped: Counter[str] = Counter()  # by reason
        self._warnings: Counter[str] = Counter()
        self._receiver, self._credentials = receiver, credentials
        self._patience_ms = min(max(1, round(1000 * patience)), 2**31 - 1)
        self._context = zmq.asyncio.Context(threads)
        self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        self._router: Connection | None = None
        self._listening: list[asyncio.Task[None]] = []
        self._callers: set[int] = set()  # descriptors of connections that have sent a message
        self._dialled: dict[str, _Dialled] = {}

    def listen(self, host: str, fd: int | None = None, port: int = 0) -> str:
        """Listens on `port`, a free port, or the listening socket `fd`. Returns the endpoint."""
        socket = self._new_socket(zmq.ROUTER)
        socket.router_mandatory = True
        if fd is not None:
            socket.use_fd = fd
        jobs = []
        if self._credentials.secret:
            self._credentials.require_on(socket)
            jobs.append(answer_handshakes(self._context, self._credentials))
        self._router = Connection(socket, self._hear_caller)
        monitor = _monitor(socket, zmq.EVENT_DISCONNECTED | _REFUSED_HANDSHAKES)
        jobs.append(self._count_rejected(self._router, monitor))
        self._listening = [*map(asyncio.ensure_future, jobs)]
        socket.ipv6 = ":" in host
        socket.bind(f"tcp://{join_address(host, port or '*')}")
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, peer: Peer, message: Message, payload: memoryview | None = None) -> None:
        """Queues a message, dialling `peer` if need be. `payload` is not copied.

        An endpoint with a "#suffix" is another connection to the same place.
        """
        frames = (encode(message),) if payload is None else (encode(message), payload)
        try:
            if isinstance(peer, str):
                self._dial(peer).send(frames)
            elif self._router:
                self._router.send((peer, *frames))
            else:
                raise zmq.ZMQError(zmq.EHOSTUNREACH)
        except zmq.ZMQError:
            asyncio.get_running_loop().call_soon(self._report_gone, peer)

    def hang_up(self, endpoint: str) -> None:
        if dialled := self._dialled.pop(endpoint, None):
            dialled.watching.cancel()
            dialled.connection.close()
            dialled.monitor.close(linger=0)

    def close(self) -> None:
        for endpoint in list(self._dialled):
            self.hang_up(endpoint)
        for task in self._listening:
            task.cancel()
        if self._router:
            self._router.close(linger_ms=1000)  # a draining worker's last tokens are still queued
        self._context.destroy(linger=0)

    def _new_socket(self, kind: int) -> zmq.SyncSocket:
        socket = cast(zmq.SyncSocket, self._context.socket(kind, cast(Any, zmq.Socket)))
        socket.set_hwm(0)  # at a high-water mark, ZeroMQ would block or drop
        socket.maxmsgsize = MAX_FRAME_BYTES
        # ZeroMQ's own thread answers these pings, however busy Python is.
        socket.heartbeat_ivl = max(1, self._patience_ms // 10)
        socket.heartbeat_timeout = socket.handshake_ivl = self._patience_ms
        socket.connect_timeout = self._patience_ms
        return socket

    def _dial(self, endpoint: str) -> Connection:
        if endpoint not in self._dialled:
            socket = self._new_socket(zmq.DEALER)
            socket.ipv6 = "[" in endpoint
            if self._credentials.secret:
                self._credentials.present_on(socket)
            connection = Connection(socket, partial(self._hear, endpoint))
            monitor = _monitor(socket, zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
            watching = asyncio.create_task(self._watch(monitor, endpoint))
            self._dialled[endpoint] = _Dialled(connection, monitor, watching)
            socket.connect(endpoint.partition("#")[0])
        return self._dialled[endpoint].connection

    async def _watch(self, monitor: zmq.asyncio.Socket, endpoint: str) -> None:
        await monitor.recv_multipart()
        await self._dialled[endpoint].connection.drain()  # its last words
        self._report_gone(endpoint)

    async def _count_rejected(self, router: Connection, monitor: zmq.asyncio.Socket) -> None:
        """ZeroMQ cuts off strangers and oversized frames itself, and reports only that it did.

        A connection that ends with no message is no cause for a warning unless its handshake was
        refused, since a member gives up like that on a service that is slow to start.
        """
        is_refused = False
        while True:
            event = parse_monitor_message(await monitor.recv_multipart())
            if event["event"] != zmq.EVENT_DISCONNECTED:
                is_refused = True  # the end of that connection is the next event
                continue
            await router.drain()
            if event["value"] in self._callers:
                self._callers.remove(event["value"])
            elif is_refused:
                self._drop("connection", "it has no secret, or speaks another protocol")
            else:
                self.dropped["connection"] += 1
                logger.debug("a connection ended with no message, or with an oversized frame")
            is_refused = False

    def _drop(self, what: str, why: str) -> None:
        self.dropped[what] += 1
        self._warnings[what] += 1
        if (count := self._warnings[what]).bit_count() == 1:  # a flood must not flood the log
            logger.warning("dropped a %s (%d so far): %.200r", what, count, why)

    def _report_gone(self, peer: Peer) -> None:
        if isinstance(peer, str):
            self.hang_up(peer)
        self._receiver(peer, PeerGone(), None)

    def _hear_caller(self, frames: list[zmq.Frame]) -> None:
        self._callers.add(int(frames[1].get(zmq.SRCFD)))
        self._hear(frames[0].bytes, frames[1:])

    def _hear(self, peer: Peer, frames: list[zmq.Frame]) -> None:
        try:
            message = decode(frames[0].buffer)
        except ValueError as error:
            self._drop("message", str(error))
            return
        try:
            self._receiver(peer, message, frames[1].buffer if frames[1:] else None)
        except Exception:
            logger.exception("could not handle a %s message", type(message).__name__)


def _monitor(socket: zmq.SyncSocket, events: int) -> zmq.asyncio.Socket:
    """A monitor is of the kind that the context makes."""
    return cast(zmq.asyncio.Socket, socket.get_monitor_socket(events))

"""A service's ZeroMQ sockets: one that listens, and one for each peer that it dials.

ZeroMQ hides reconnections, and messages can be lost across one. Here a connection is a session
instead: it delivers everything in order until it ends, and its end is reported as `PeerGone`.
"""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from kvrelay.protocol.addresses import join_address
from kvrelay.protocol.auth import NO_SECRET, Credentials, answer_handshakes
from kvrelay.protocol.messages import MAX_FRAME_BYTES, Message, Peer, PeerGone, decode, encode

logger = logging.getLogger(__name__)

Receiver = Callable[[Peer, Message | PeerGone, memoryview | None], None]

MAX_SOCKETS = 2**14  # each dialled peer takes three, and ZeroMQ's own limit is 1,023
READ_BURST = 8  # messages in one turn of the loop, so that a backlog of steps can be sent as one


class _Dialled(NamedTuple):
    socket: zmq.asyncio.Socket
    monitor: zmq.asyncio.Socket
    tasks: list[asyncio.Task[None]]


class Switchboard:
    """Belongs to one event loop. Sending never blocks; senders bound what they have in flight."""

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
        self._receiver, self._credentials = receiver, credentials
        self._patience_ms = min(max(1, round(1000 * patience)), 2**31 - 1)
        self._context = zmq.asyncio.Context(threads)
        self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        self._router = self._new_socket(zmq.ROUTER)
        self._router.router_mandatory = True
        self._listening: list[asyncio.Task[None]] = []
        self._callers: set[int] = set()  # descriptors of connections that have sent a message
        self._dialled: dict[str, _Dialled] = {}

    def listen(self, host: str, fd: int | None = None, port: int = 0) -> str:
        """Listens on `port`, a free port, or the listening socket `fd`. Returns the endpoint."""
        if fd is not None:
            self._router.use_fd = fd
        jobs = []
        if self._credentials.secret:
            self._credentials.require_on(self._router)
            jobs.append(answer_handshakes(self._context, self._credentials))
        monitor = self._router.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        jobs += self._read(self._router, None), self._count_rejected(monitor)
        self._listening = [*map(asyncio.ensure_future, jobs)]
        self._router.ipv6 = ":" in host
        self._router.bind(f"tcp://{join_address(host, port or '*')}")
        return self._router.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, peer: Peer, message: Message, payload: memoryview | None = None) -> None:
        """Queues a message, dialling `peer` if need be. `payload` is not copied.

        An endpoint with a "#suffix" is another connection to the same place.
        """
        frames = [encode(message)] if payload is None else [encode(message), payload]
        try:
            if isinstance(peer, str):
                sent = self._dial(peer).send_multipart(frames, zmq.DONTWAIT, copy=False)
            else:
                sent = self._router.send_multipart([peer, *frames], zmq.DONTWAIT, copy=False)
            asyncio.ensure_future(sent).result()  # done already, since it may not wait
        except zmq.ZMQError:
            asyncio.get_running_loop().call_soon(self._report_gone, peer)

    def hang_up(self, endpoint: str) -> None:
        if dialled := self._dialled.pop(endpoint, None):
            for task in dialled.tasks:
                task.cancel()
            dialled.socket.disable_monitor()
            dialled.monitor.close(linger=0)
            dialled.socket.close(linger=0)

    def close(self) -> None:
        for endpoint in list(self._dialled):
            self.hang_up(endpoint)
        for task in self._listening:
            task.cancel()
        if self._listening and not self._router.closed:
            self._router.disable_monitor()
        self._router.close(linger=1000)  # a draining worker's last tokens are still queued
        self._context.destroy(linger=0)

    def _new_socket(self, kind: int) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.set_hwm(0)  # at a high-water mark, ZeroMQ would block or drop
        socket.maxmsgsize = MAX_FRAME_BYTES
        # ZeroMQ's own thread answers these pings, however busy Python is.
        socket.heartbeat_ivl = max(1, self._patience_ms // 10)
        socket.heartbeat_timeout = socket.handshake_ivl = self._patience_ms
        socket.connect_timeout = self._patience_ms
        return socket

    def _dial(self, endpoint: str) -> zmq.asyncio.Socket:
        if endpoint not in self._dialled:
            socket = self._new_socket(zmq.DEALER)
            socket.ipv6 = "[" in endpoint
            if self._credentials.secret:
                self._credentials.present_on(socket)
            monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
            tasks = [self._read(socket, endpoint), self._watch(monitor, endpoint)]
            self._dialled[endpoint] = _Dialled(socket, monitor, [*map(asyncio.create_task, tasks)])
            socket.connect(endpoint.partition("#")[0])
        return self._dialled[endpoint].socket

    async def _watch(self, monitor: zmq.asyncio.Socket, endpoint: str) -> None:
        await monitor.recv_multipart()
        await _let_reader_finish(self._dialled[endpoint].socket)
        self._report_gone(endpoint)

    async def _count_rejected(self, monitor: zmq.asyncio.Socket) -> None:
        """ZeroMQ cuts off strangers and oversized frames itself, and reports only that it did."""
        while True:
            descriptor = parse_monitor_message(await monitor.recv_multipart())["value"]
            await _let_reader_finish(self._router)
            if descriptor in self._callers:
                self._callers.remove(descriptor)
            else:
                self._drop("connection", "no secret, another protocol or an oversized frame")

    def _drop(self, what: str, why: str) -> None:
        self.dropped[what] += 1
        if (count := self.dropped[what]).bit_count() == 1:  # a flood must not flood the log
            logger.warning("dropped a %s (%d so far): %.200r", what, count, why)

    def _report_gone(self, peer: Peer) -> None:
        if isinstance(peer, str):
            self.hang_up(peer)
        self._receiver(peer, PeerGone(), None)

    async def _read(self, socket: zmq.asyncio.Socket, endpoint: str | None) -> None:
        for count in itertools.count(1):
            frames = await socket.recv_multipart(copy=False)
            peer = endpoint or frames.pop(0).bytes
            if endpoint is None:
                self._callers.add(int(frames[0].get(zmq.SRCFD)))
            try:
                message = decode(frames[0].buffer)
            except ValueError as error:
                self._drop("message", str(error))
            else:
                try:
                    self._receiver(peer, message, frames[1].buffer if frames[1:] else None)
                except Exception:
                    logger.exception("could not handle a %s message", type(message).__name__)
            if count % READ_BURST == 0 or socket.closed:
                await asyncio.sleep(0)  # a backlog is received without ever yielding to the loop


async def _let_reader_finish(socket: zmq.asyncio.Socket) -> None:
    """Waits until a departed peer's last words have been delivered."""
    # Not `poll`: it would use up the edge that wakes the reader, which this call passes on.
    while int(socket.get(zmq.EVENTS)) & zmq.POLLIN:
        await asyncio.sleep(0)
    await asyncio.sleep(0)

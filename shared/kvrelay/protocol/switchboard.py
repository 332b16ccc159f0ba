"""A service's ZeroMQ sockets: one that listens, and one for each peer that it dials.

ZeroMQ hides reconnections, and messages can be lost across one. Here a connection is a session
instead: it delivers everything in order until it ends, and its end is reported as `PeerGone`.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

import zmq
import zmq.asyncio

from kvrelay.protocol.messages import MAX_FRAME_BYTES, Message, Peer, PeerGone, decode, encode

logger = logging.getLogger(__name__)

Receiver = Callable[[Peer, Message | PeerGone, memoryview | None], None]


class _Dialled(NamedTuple):
    socket: zmq.asyncio.Socket
    monitor: zmq.asyncio.Socket
    tasks: list[asyncio.Task[None]]


class Switchboard:
    """Belongs to one event loop. Sending never blocks; senders bound what they have in flight."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._context = zmq.asyncio.Context()
        self._router = self._new_socket(zmq.ROUTER)
        self._router.router_mandatory = True
        self._listening: asyncio.Task[None] | None = None
        self._dialled: dict[str, _Dialled] = {}

    def listen(self, host: str, fd: int | None = None) -> str:
        """Listens on a free port, or on the already listening socket `fd`. Returns the endpoint."""
        if fd is not None:
            self._router.use_fd = fd
        self._router.bind(f"tcp://{host}:*")
        self._listening = asyncio.create_task(self._read(self._router, None))
        return self._router.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, peer: Peer, message: Message, payload: memoryview | None = None) -> None:
        """Queues a message, dialling `peer` if need be. `payload` is not copied."""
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
        if self._listening:
            self._listening.cancel()
        self._router.close(linger=1000)  # a draining worker's last tokens are still queued
        self._context.term()

    def _new_socket(self, kind: int) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.set_hwm(0)  # at a high-water mark, ZeroMQ would block or drop
        socket.maxmsgsize = MAX_FRAME_BYTES
        return socket

    def _dial(self, endpoint: str) -> zmq.asyncio.Socket:
        if endpoint not in self._dialled:
            socket = self._new_socket(zmq.DEALER)
            monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
            tasks = [self._read(socket, endpoint), self._watch(monitor, endpoint)]
            self._dialled[endpoint] = _Dialled(socket, monitor, [*map(asyncio.create_task, tasks)])
            socket.connect(endpoint)
        return self._dialled[endpoint].socket

    async def _watch(self, monitor: zmq.asyncio.Socket, endpoint: str) -> None:
        await monitor.recv_multipart()
        socket = self._dialled[endpoint].socket
        while await socket.poll(timeout=0):
            await asyncio.sleep(0)  # let the reader deliver the peer's last words
        await asyncio.sleep(0)
        self._report_gone(endpoint)

    def _report_gone(self, peer: Peer) -> None:
        if isinstance(peer, str):
            self.hang_up(peer)
        self._receiver(peer, PeerGone(), None)

    async def _read(self, socket: zmq.asyncio.Socket, endpoint: str | None) -> None:
        while True:
            frames = await socket.recv_multipart(copy=False)
            peer = endpoint or frames.pop(0).bytes
            try:
                message = decode(frames[0].buffer)
            except ValueError as error:
                logger.warning("dropped a malformed message: %r", str(error))
            else:
                try:
                    self._receiver(peer, message, frames[1].buffer if frames[1:] else None)
                except Exception:
                    logger.exception("could not handle a %s message", type(message).__name__)
            await asyncio.sleep(0)  # a backlog is received without ever yielding to the loop

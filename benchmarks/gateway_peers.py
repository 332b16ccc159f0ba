"""What stands on each side of the gateway in its benchmark: workers with no model, and clients."""

import asyncio
import os
import random
import time
from collections import deque
from collections.abc import Callable

from kvrelay.directory.embedded import announce_forever
from kvrelay.kvcache.hashing import page_hashes, token_array
from kvrelay.net.addresses import LOOPBACK
from kvrelay.net.auth import Credentials
from kvrelay.net.sockets import SocketManager
from kvrelay.protocol.messages import (
    Announce,
    Booked,
    CacheChanges,
    Capacity,
    Fingerprint,
    Generate,
    Hello,
    Message,
    Origin,
    Peer,
    PeerGone,
    PromptReport,
    Role,
    Status,
    Update,
    Updates,
)
from kvrelay.worker.heartbeat import Heartbeat

HEARTBEAT_SECONDS = 0.2
POOL_TOKENS = 463_296  # of Llama-8B on an H100


class StandIn:
    """A worker that has its pool full, and so evicts a prompt for each that it stores."""

    def __init__(self, role: Role, fingerprint: Fingerprint, credentials: Credentials) -> None:
        self._role, self._credentials = role, credentials
        self._page_size = fingerprint.page_size
        capacity = Capacity(POOL_TOKENS // self._page_size, 1024, 2048, 128)
        self._status = Status("ready", fingerprint=fingerprint, capacity=capacity)
        self._sockets = SocketManager(self._receive, credentials)
        self._heartbeat = Heartbeat(self._sockets.send, lambda: self._status)
        self._prompts: deque[list[bytes]] = deque()

    async def run(self, directory: str) -> None:
        endpoint = self._sockets.listen(LOOPBACK)
        me = Announce(self._role, self._role, "here", os.getpid(), endpoint, None, time.time())
        announcing = asyncio.create_task(announce_forever(directory, me, self._credentials))
        try:
            while True:
                self._heartbeat.send_heartbeats()
                await asyncio.sleep(HEARTBEAT_SECONDS)
        finally:
            announcing.cancel()
            self._sockets.close()

    def store(self, names: list[bytes]) -> None:
        feed = self._heartbeat.feed
        self._prompts.append(names)
        is_full = (len(feed) + len(names)) * self._page_size > POOL_TOKENS
        feed.record(CacheChanges(names, self._prompts.popleft() if is_full else []))

    def _receive(self, peer: Peer, message: Message | PeerGone, _: memoryview | None) -> None:
        if isinstance(message, Hello | Booked | PeerGone):
            self._heartbeat.handle(peer, message)


class DecodeStandIn(StandIn):
    """It answers a prompt with its first token at once, and gives the others when told to step."""

    def __init__(
        self, fingerprint: Fingerprint, credentials: Credentials, prefill: StandIn, text: list[int]
    ) -> None:
        super().__init__("decode", fingerprint, credentials)
        self._prefill, self._text = prefill, text
        self._gateway: Peer = b""
        self._left: dict[int, int] = {}  # tokens, by job

    def step(self) -> None:
        tokens = random.choices(self._text, k=len(self._left))
        updates = list(map(self._next, list(self._left), tokens))
        self._sockets.send(self._gateway, Updates(updates))

    def _next(self, id: int, token: int) -> Update:
        update = Update(id, [token], origins=[Origin.SAMPLED])
        self._left[id] -= 1
        if not self._left[id]:
            del self._left[id]
            update.finish_reason = "length"
        return update

    def _receive(self, peer: Peer, message: Message | PeerGone, frame: memoryview | None) -> None:
        if not isinstance(message, Generate):
            return super()._receive(peer, message, frame)
        names = page_hashes(message.root, token_array(message.tokens), self._page_size)
        self._prefill.store(names)
        self.store(names)
        self._gateway, self._left[message.id] = peer, message.sampling.max_tokens
        update = self._next(message.id, self._text[0])
        update.prompt = PromptReport(0, len(names) * self._page_size, None, {}, message.prefill)
        return self._sockets.send(peer, Updates([update]))


class Connection(asyncio.Protocol):
    """A client that only counts events, so that it takes less time than the gateway."""

    def __init__(self, on_events: Callable[[int], None]) -> None:
        self._on_events = on_events
        self._tail = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport

    def post(self, path: str, body: bytes) -> asyncio.Future[None]:
        """Done when the stream has ended."""
        self._ended, self._tail = asyncio.Future[None](), b""
        head = f"POST {path} HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}\r\n\r\n"
        self.transport.write(head.encode() + body)
        return self._ended

    def data_received(self, data: bytes) -> None:
        if b'{"error":' in data:
            raise SystemExit(f"the gateway answered {data!r}")
        self._on_events((self._tail[-1:] + data).count(b"\n\n"))
        self._tail = (self._tail + data)[-7:]
        if self._tail == b"\r\n0\r\n\r\n":
            self._ended.set_result(None)

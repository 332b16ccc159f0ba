"""A real worker's heartbeat and a real gateway's registry, joined by a directory."""

import asyncio
import socket
import time
from unittest.mock import Mock

from kvrelay.directory.embedded import EmbeddedDirectory
from kvrelay.directory.redis import RedisDirectory
from kvrelay.net.auth import Credentials
from kvrelay.net.sockets import SocketManager
from kvrelay.protocol.messages import Announce, CacheChanges, Status
from kvrelay.worker.heartbeat import Heartbeat
from kvrelay_gateway.cluster.registry import WorkerRegistry
from kvrelay_gateway.scheduling.dispatcher import Dispatcher

CREDENTIALS = Credentials(b"secret")


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


class Member:
    def start(self, coroutine, close):
        self._task, self._close = asyncio.create_task(coroutine), close

    async def stop(self):
        if self._task.cancel():
            await asyncio.wait([self._task])
            self._close()
        assert self._task.cancelled()


class Worker(Member):
    def __init__(self, id, directory, credentials):
        board = SocketManager(lambda peer, message, _: presence.handle(peer, message), credentials)
        presence = Heartbeat(board.send, Status)
        self.feed, self.names = presence.feed, set()
        info = Announce(id, "decode", "host", 1, board.listen("127.0.0.1"), None, time.time())
        self.start(directory.advertise(info, self.feed), board.close)

    def change(self, stored=(), evicted=()):
        self.names = self.names - set(evicted) | set(stored)
        self.feed.record(CacheChanges(list(stored), list(evicted)))


class Gateway(Member):
    def __init__(self, directory):
        self._dispatcher = Dispatcher("lpm", 60)
        registry = WorkerRegistry(self._dispatcher, Mock(), CREDENTIALS, patience=30)
        self.start(directory.watch(registry), registry.close)

    @property
    def index(self):
        return {each.info.id: each.cached for each in self._dispatcher.workers.values()}

    async def shows(self, **index):
        await eventually(lambda: self.index == index)


class World:
    def __init__(self, redis):
        self.redis, self.members = redis, []
        self.registry = socket.create_server(("127.0.0.1", 0))

    def worker(self, id, credentials=CREDENTIALS):
        endpoint = f"tcp://127.0.0.1:{self.registry.getsockname()[1]}"
        self.members.append(
            Worker(id, self._directory(credentials, endpoint=endpoint), credentials)
        )
        return self.members[-1]

    def gateway(self):
        fd = -1 if self.redis else self.registry.dup().detach()
        self.members.append(Gateway(self._directory(CREDENTIALS, listening_fd=fd)))
        return self.members[-1]

    def _directory(self, credentials, **where):
        if self.redis:
            return RedisDirectory(self.redis.url, credentials)
        return EmbeddedDirectory(credentials, **where)

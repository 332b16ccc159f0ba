"""A worker process: the engine on one thread, and the sockets on an event loop beside it.

The two meet only at the inbox and at `send`, so a step never waits on a socket, and heartbeats
go on during a long step.
"""

import asyncio
import logging
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from os import getpid
from typing import Any

import msgspec
import torch
from torch import Tensor

from kvrelay.directory.embedded import announce_forever
from kvrelay.engine.core import Engine
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.spec import WorkerSpec
from kvrelay.engine.startup import start_runner
from kvrelay.protocol.messages import Announce, Hello, Message, Pages, Peer, PeerGone, Status
from kvrelay.protocol.switchboard import Switchboard
from kvrelay.transfer.copier import Copier
from kvrelay.transfer.link import Link

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.2
# No step takes this long. The worker exits, so that its streams resume and it is restarted.
HUNG_STEP_SECONDS = 600

EngineFactory = Callable[[ModelRunner, Link, float], Engine[Any]]


class Worker:
    def __init__(self, spec: WorkerSpec, make_engine: EngineFactory) -> None:
        self._spec = spec
        self._make_engine = make_engine
        self._loop = asyncio.get_running_loop()
        self._switchboard = Switchboard(self._receive)
        self._copier: Copier | None = None
        self._inbox: queue.SimpleQueue[tuple[Peer, Message | PeerGone, Tensor | None]]
        self._inbox = queue.SimpleQueue()
        self._gateways: set[Peer] = set()
        self._is_draining = False
        # Written by the engine's thread, and read by the loop's.
        self._status = Status()
        self._last_turn: float | None = None
        self._ended: asyncio.Future[None] = self._loop.create_future()

    async def run(self, name: str, directory: str) -> None:
        """Serves until SIGTERM and the end of the work in hand."""
        self._loop.add_signal_handler(signal.SIGTERM, self._drain)
        endpoint = self._switchboard.listen("127.0.0.1")
        me = Announce(
            f"{name}-{getpid()}", self._spec.role, socket.gethostname(), getpid(), endpoint
        )
        announcing = asyncio.create_task(announce_forever(directory, me))
        threading.Thread(target=self._run_engine, name="engine", daemon=True).start()
        try:
            while not self._ended.done():
                self._send_heartbeat()
                if self._last_turn and time.monotonic() - self._last_turn > HUNG_STEP_SECONDS:
                    raise RuntimeError(f"a step has not ended in {HUNG_STEP_SECONDS} s")
                await asyncio.wait([self._ended], timeout=HEARTBEAT_SECONDS)
            self._ended.result()
        finally:
            announcing.cancel()
            if self._copier:
                self._copier.close()
            self._switchboard.close()

    def send(self, peer: Peer, message: Message, frame: memoryview | None = None) -> None:
        self._loop.call_soon_threadsafe(self._switchboard.send, peer, message, frame)

    def send_pages(self, peer: Peer, message: Pages, data: Tensor) -> None:
        assert self._copier is not None
        self._copier.to_frame(data, lambda frame: self.send(peer, message, frame))

    def _receive(self, peer: Peer, message: Message | PeerGone, frame: memoryview | None) -> None:
        if isinstance(message, Hello):
            self._gateways.add(peer)
            self._send_heartbeat()
        elif isinstance(message, PeerGone):
            self._gateways.discard(peer)
        if frame is not None and self._copier:
            self._copier.to_device(frame, lambda data: self._inbox.put((peer, message, data)))
        else:
            self._inbox.put((peer, message, None))

    def _send_heartbeat(self) -> None:
        status = self._status
        if self._is_draining:
            status = msgspec.structs.replace(status, state="draining")
        for gateway in self._gateways:
            self._switchboard.send(gateway, status)

    def _drain(self) -> None:
        self._is_draining = True
        self._send_heartbeat()
        if self._last_turn is None:  # still loading, so there is nothing to finish
            self._end(None)

    def _end(self, error: Exception | None) -> None:
        if self._ended.done():
            return
        if error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    def _run_engine(self) -> None:
        try:
            with torch.inference_mode():
                runner = start_runner(self._spec)
                self._copier = Copier(runner.device)
                timeout = self._spec.options.transfer_timeout_seconds
                self._step_until_drained(self._make_engine(runner, self, timeout))
        except Exception as error:
            self._loop.call_soon_threadsafe(self._end, error)
        else:
            self._loop.call_soon_threadsafe(self._end, None)

    def _step_until_drained(self, engine: Engine[Any]) -> None:
        logger.info("ready")
        is_busy = False
        while not (self._is_draining and engine.is_idle and self._inbox.empty()):
            self._status, self._last_turn = engine.status(), time.monotonic()
            if not is_busy:
                with suppress(queue.Empty):  # deadlines need a turn now and then
                    engine.handle(*self._inbox.get(timeout=HEARTBEAT_SECONDS))
            for _ in range(self._inbox.qsize()):
                engine.handle(*self._inbox.get())
            self._status = engine.status()
            is_busy = engine.step(time.monotonic())

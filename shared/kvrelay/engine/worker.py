"""A worker process: the step loop on one thread, and the sockets on an event loop beside it.

Heartbeats come from the event loop, so they go on during a long step. That loop also watches the
step: one that still finishes layers is busy, and one that does not has hung.
"""

import asyncio
import faulthandler
import itertools
import logging
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable
from os import getpid
from typing import Any

import zmq
from aiohttp import web
from msgspec.structs import replace
from torch import Tensor

from kvrelay.directory import Directory
from kvrelay.directory.embedded import EmbeddedDirectory
from kvrelay.engine.core import Engine
from kvrelay.engine.loading import shared_blocks
from kvrelay.engine.monitor import WorkerMonitor
from kvrelay.engine.presence import Presence
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.spec import WorkerSpec
from kvrelay.engine.startup import start_runner
from kvrelay.engine.step_loop import StepLoop
from kvrelay.errors import StartupError, WorkerHungError
from kvrelay.heap import end_loading
from kvrelay.options import ClusterOptions
from kvrelay.protocol.addresses import LOOPBACK, bind, join_address
from kvrelay.protocol.messages import (
    Announce,
    Booked,
    Busy,
    CacheChanges,
    Fetch,
    Hello,
    Lane,
    Message,
    Pages,
    Parked,
    Peer,
    PeerGone,
    Refuse,
    Status,
    Stripe,
    Taken,
)
from kvrelay.protocol.switchboard import Switchboard
from kvrelay.transfer.courier import Courier
from kvrelay.transfer.exporter import outbox_bytes
from kvrelay.transfer.lanes import LANES
from kvrelay.transfer.link import Link

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.2
BEATS_PER_PROBE = 10
HUNG_STEP_SECONDS = ClusterOptions().hang_timeout_seconds
FEED: Peer = b"feed"  # the engine tells its cache's changes to this peer, which is in-process

EngineFactory = Callable[[ModelRunner, Link, float], Engine[Any]]


class Worker:
    def __init__(self, spec: WorkerSpec, make_engine: EngineFactory) -> None:
        self._spec = spec
        self._make_engine = make_engine
        self._loop = asyncio.get_running_loop()
        self._steps = StepLoop()
        patience = spec.cluster.heartbeat_timeout_seconds
        self._switchboard = Switchboard(self._receive, spec.credentials, patience, LANES)
        self._presence = Presence(self._switchboard.send, self._status)
        self._monitor = WorkerMonitor(self._steps, self._switchboard.dropped, self._why_not_ready)
        self._courier = Courier(
            self._switchboard,
            lambda *parcel: self._steps.inbox.put(parcel),
            self._monitor.count_frame,
        )
        self._transfer_peers: set[Peer] = set()
        self._ended: asyncio.Future[None] = self._loop.create_future()

    async def run(self, name: str, directory: str | Directory) -> None:
        """Serves until SIGTERM and the end of the work in hand.

        `directory` may be the endpoint of an embedded one.
        """
        if isinstance(directory, str):
            directory = EmbeddedDirectory(self._spec.credentials, endpoint=directory)
        for signum in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(signum, self._drain)
        http = web.AppRunner(self._monitor.application(), access_log=None, shutdown_timeout=0.1)
        await http.setup()
        me = await self._listen(name, http)
        advertising = asyncio.create_task(directory.advertise(me, self._presence.feed))
        self._steps.inbox.put((FEED, Hello(), None))
        threading.Thread(target=self._run_engine, name="engine", daemon=True).start()
        try:
            await self._watch_steps(advertising)
        finally:
            advertising.cancel()
            self._courier.close()
            self._switchboard.close()
            await asyncio.wait([advertising])
            await http.cleanup()

    def send(self, peer: Peer, message: Message, frame: memoryview | None = None) -> None:
        self._loop.call_soon_threadsafe(self._send, peer, message, frame)

    def send_pages(self, peer: Peer, message: Pages, data: Tensor) -> None:
        self._courier.send_pages(peer, message, data)

    async def _listen(self, name: str, http: web.AppRunner) -> Announce:
        where = self._spec.listen
        host = where.host or LOOPBACK
        listener = bind(host, where.port)
        await web.SockSite(http, listener).start()
        try:
            bound = self._switchboard.listen(listener.getsockname()[0], port=where.peer_port)
        except zmq.ZMQError as error:
            raise StartupError(f"cannot listen: {error}; choose another --peer-port") from error
        advertised = where.advertise_host or host
        endpoint = f"tcp://{join_address(advertised, bound.rpartition(':')[2])}"
        metrics = f"http://{join_address(advertised, listener.getsockname()[1])}/metrics"
        id = f"{name}-{getpid()}"
        logger.info("%s listens at %s, with metrics at %s", id, endpoint, metrics)
        role, pid = self._spec.role, getpid()
        return Announce(id, role, socket.gethostname(), pid, endpoint, metrics, time.time())

    async def _watch_steps(self, advertising: asyncio.Task[None]) -> None:
        steps, limit = self._steps, self._spec.cluster.hang_timeout_seconds
        stalled_beats = 0  # beats and not seconds, so that a pause of the whole process is no hang
        for beat in itertools.count():
            self._presence.send_heartbeats()
            if beat % BEATS_PER_PROBE == 0:
                self._courier.lanes.probe_callers()
            turns, progress = steps.turns, steps.progress
            ended, _ = await asyncio.wait([self._ended, advertising], timeout=HEARTBEAT_SECONDS)
            if ended:
                ended.pop().result()
                return
            stalled_beats = stalled_beats + 1 if steps.progress == progress != 0 else 0
            if stalled_beats * HEARTBEAT_SECONDS > limit:
                faulthandler.dump_traceback()
                raise WorkerHungError(f"hung: its step has finished no layer in {limit:g} s")
            if steps.turns == turns and steps.progress != progress:
                for peer in self._transfer_peers:
                    self._switchboard.send(peer, Busy())

    def _send(self, peer: Peer, message: Message, frame: memoryview | None) -> None:
        if isinstance(message, CacheChanges):
            self._presence.feed.record(message)
            return
        if isinstance(message, Fetch):
            self._transfer_peers.add(peer)
            if isinstance(peer, str):
                self._courier.lanes.dial(peer)
        self._monitor.on_sent(message, frame)
        self._switchboard.send(peer, message, frame)

    def _receive(self, peer: Peer, message: Message | PeerGone, frame: memoryview | None) -> None:
        match message:
            case Hello() | Booked() | Refuse():
                self._presence.handle(peer, message)
                return
            case Fetch():
                self._transfer_peers.add(peer)
            case PeerGone():
                peer = self._courier.on_gone(peer)
                self._presence.handle(peer, message)
                self._transfer_peers.discard(peer)
            case Lane() | Stripe() | Parked() | Taken():
                self._courier.receive(peer, message, frame)
                return
        self._steps.inbox.put((peer, message, None))

    def _status(self) -> Status:
        status = self._steps.status
        return replace(status, state="draining") if self._steps.is_draining else status

    def _why_not_ready(self) -> str | None:
        state = self._status().state
        return self._presence.refusal if state == "ready" else state

    def _drain(self) -> None:
        """What is unfinished at the deadline, or at a second signal, resumes on another worker."""
        if self._steps.is_draining or not self._steps.progress:
            self._end(None)
        self._steps.is_draining = True
        self._presence.send_heartbeats()
        self._loop.call_later(self._spec.cluster.drain_timeout_seconds, self._end, None)

    def _end(self, error: Exception | None) -> None:
        if self._ended.done():
            return
        if error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    def _run_engine(self) -> None:
        try:
            self._steps.run(self._start_engine)
        except Exception as error:
            self._loop.call_soon_threadsafe(self._end, error)
        else:
            self._loop.call_soon_threadsafe(self._end, None)

    def _start_engine(self) -> Engine[Any]:
        runner = start_runner(self._spec)
        blocks = shared_blocks(self._spec, runner.device) if self._spec.uses_outbox else None
        size = outbox_bytes(runner.page_bytes, runner.capacity.step_tokens // runner.page_size)
        self._courier.equip(runner.device, blocks, f"outbox {secrets.token_hex(8)}", size)
        engine = self._make_engine(runner, self, self._spec.options.transfer_timeout_seconds)
        engine.when_written = self._courier.when_written
        end_loading()
        return engine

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
from functools import partial
from os import getpid
from typing import Any

import zmq
from aiohttp import web
from msgspec.structs import replace
from torch import Tensor

from kvrelay.config.worker import WorkerSpec
from kvrelay.directory import Directory
from kvrelay.engine.core import Engine
from kvrelay.engine.runner import ModelRunner
from kvrelay.errors import StartupError, WorkerHungError
from kvrelay.heap import end_loading
from kvrelay.net.addresses import LOOPBACK, bind, join_address
from kvrelay.net.sockets import SocketManager
from kvrelay.protocol.messages import (
    Announce,
    Booked,
    Busy,
    CacheChanges,
    Fetch,
    FrameReady,
    Hello,
    Lane,
    Message,
    Pages,
    Peer,
    PeerGone,
    Refuse,
    SlotFreed,
    Status,
    Stripe,
    TileRows,
)
from kvrelay.tracing import make_tracer
from kvrelay.transfer.flow_control import staging_bytes
from kvrelay.transfer.link import Link
from kvrelay.transfer.transport import KvTransport
from kvrelay.transfer.zmq import LANES
from kvrelay.worker.heartbeat import Heartbeat
from kvrelay.worker.metrics import WorkerMetrics
from kvrelay.worker.spans import WorkerSpans
from kvrelay.worker.startup import shared_blocks, start_runner
from kvrelay.worker.step_loop import StepLoop

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.2
BEATS_PER_PROBE = 10
FEED: Peer = b"feed"  # the engine tells its cache's changes to this peer, which is in-process

EngineFactory = Callable[[ModelRunner, Link, float], Engine[Any]]


class Worker:
    def __init__(self, spec: WorkerSpec, make_engine: EngineFactory) -> None:
        self._spec = spec
        self._make_engine = make_engine
        self._loop = asyncio.get_running_loop()
        self._steps = StepLoop()
        patience = spec.cluster.heartbeat_timeout_seconds
        self._sockets = SocketManager(self._receive, spec.credentials, patience, LANES)
        self._heartbeat = Heartbeat(self._sockets.send, self._status)
        self._metrics = WorkerMetrics(self._steps, self._sockets.dropped, self._why_not_ready)
        self._transport = KvTransport(
            self._sockets,
            lambda *parcel: self._steps.inbox.put(parcel),
            self._metrics.count_frame,
        )
        self._spans: WorkerSpans | None = None
        self._transfer_peers: set[Peer] = set()
        self._ended: asyncio.Future[None] = self._loop.create_future()

    async def run(self, name: str, directory: Directory) -> None:
        """Serves until SIGTERM and the end of the work in hand."""
        for signum in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(signum, self._drain)
        http = web.AppRunner(self._metrics.application(), access_log=None, shutdown_timeout=0.1)
        await http.setup()
        me = await self._listen(name, http)
        tracer = make_tracer(collector := self._spec.cluster.otlp_traces_endpoint, self._spec.role)
        self._spans = WorkerSpans(tracer, me.id) if collector else None
        advertising = asyncio.create_task(directory.advertise(me, self._heartbeat.feed))
        self._steps.inbox.put((FEED, Hello(), None))
        threading.Thread(target=self._run_engine, name="engine", daemon=True).start()
        try:
            await self._watch_steps(advertising)
        finally:
            advertising.cancel()
            self._transport.close()
            self._sockets.close()
            await asyncio.wait([advertising])
            await http.cleanup()
            tracer.close()

    def send(self, peer: Peer, message: Message, frame: memoryview | None = None) -> None:
        self._loop.call_soon_threadsafe(self._send, peer, message, frame)

    def send_pages(self, peer: Peer, message: Pages, data: Tensor) -> None:
        self._transport.send_pages(peer, message, data)

    async def _listen(self, name: str, http: web.AppRunner) -> Announce:
        where = self._spec.listen
        host = where.host or LOOPBACK
        listener = bind(host, where.port)
        await web.SockSite(http, listener).start()
        try:
            bound = self._sockets.listen(listener.getsockname()[0], port=where.peer_port)
        except zmq.ZMQError as error:
            raise StartupError(f"cannot listen: {error}; choose another --peer-port") from error
        advertised = where.advertise_host or host
        endpoint = f"tcp://{join_address(advertised, bound.rpartition(':')[2])}"
        metrics = f"http://{join_address(advertised, listener.getsockname()[1])}/metrics"
        id = f"{name}-{getpid()}"
        logger.info("%s listens at %s, with metrics at %s", id, endpoint, metrics)
        role, host, origin = self._spec.role, socket.gethostname(), self._spec.origin
        return Announce(id, role, host, getpid(), endpoint, metrics, time.time(), origin)

    async def _watch_steps(self, advertising: asyncio.Task[None]) -> None:
        steps, limit = self._steps, self._spec.cluster.hang_timeout_seconds
        stalled_beats = 0  # beats and not seconds, so that a pause of the whole process is no hang
        for beat in itertools.count():
            self._heartbeat.send_heartbeats()
            if beat % BEATS_PER_PROBE == 0:
                self._transport.lanes.probe_callers()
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
                    self._sockets.send(peer, Busy())

    def _send(self, peer: Peer, message: Message, frame: memoryview | None) -> None:
        if isinstance(message, CacheChanges):
            self._heartbeat.feed.record(message)
            return
        if self._spans:
            message = self._spans.on_sending(peer, message)
        if isinstance(message, Fetch):
            self._transfer_peers.add(peer)
            if isinstance(peer, str):
                self._transport.lanes.dial(peer)
        if isinstance(message, TileRows):
            self._transport.lanes.hold_frames_behind(peer)
        self._metrics.on_sent(message, frame)
        self._sockets.send(peer, message, frame)

    def _receive(self, peer: Peer, message: Message | PeerGone, frame: memoryview | None) -> None:
        match message:
            case Hello() | Booked() | Refuse():
                self._heartbeat.handle(peer, message)
                return
            case Fetch():
                self._transfer_peers.add(peer)
            case PeerGone():
                peer = self._transport.on_gone(peer)
                self._heartbeat.handle(peer, message)
                self._transfer_peers.discard(peer)
            case Lane() | Stripe() | FrameReady() | SlotFreed():
                self._transport.receive(peer, message, frame)
                return
        if self._spans:
            self._spans.on_received(peer, message)
        self._steps.inbox.put((peer, message, None))

    def _status(self) -> Status:
        status = self._steps.status
        return replace(status, state="draining") if self._steps.is_draining else status

    def _why_not_ready(self) -> str | None:
        state = self._status().state
        return self._heartbeat.refusal if state == "ready" else state

    def _drain(self) -> None:
        """What is unfinished at the deadline, or at a second signal, resumes on another worker."""
        if self._steps.is_draining or not self._steps.progress:
            self._end(None)
        self._steps.is_draining = True
        self._heartbeat.send_heartbeats()
        self._loop.call_later(self._spec.cluster.drain_timeout_seconds, self._end, None)

    def _end(self, error: Exception | None) -> None:
        if self._ended.done():
            return
        if error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    def _run_engine(self) -> None:
        tell_gateways = partial(self._loop.call_soon_threadsafe, self._heartbeat.send_heartbeats)
        try:
            self._steps.run(self._start_engine, on_ready=tell_gateways)
        except Exception as error:
            self._loop.call_soon_threadsafe(self._end, error)
        except BaseException as panic:  # as Rust libraries raise; unreported, it would look hung
            crash = RuntimeError(f"the engine's thread raised {type(panic).__name__}")
            crash.__cause__ = panic
            self._loop.call_soon_threadsafe(self._end, crash)
        else:
            self._loop.call_soon_threadsafe(self._end, None)

    def _start_engine(self) -> Engine[Any]:
        runner = start_runner(self._spec)
        blocks = shared_blocks(self._spec, runner.device) if self._spec.uses_outbox else None
        step_pages = runner.capacity.step_tokens // runner.page_size
        size = staging_bytes(runner.page_bytes, step_pages, runner.snapshot_bytes)
        self._transport.equip(runner.device, blocks, f"staging {secrets.token_hex(8)}", size)
        engine = self._make_engine(runner, self, self._spec.options.transfer_timeout_seconds)
        engine.when_written = self._transport.when_written
        end_loading()
        return engine

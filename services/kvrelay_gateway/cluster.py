"""The gateway's connections to workers, and the jobs that run over them.

1. `submit` queues a request's jobs. Each is sent to a decode worker once there is room.
2. Its updates go to the listener, and its tokens are kept here.
3. If the worker is lost, the job is sent to another with those tokens, and goes on from there.
4. It ends with a finish reason, an error, or `cancel`.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.options import ClusterOptions, GatewayOptions
from kvrelay.protocol.messages import (
    Announce,
    CacheChanges,
    Cancel,
    Fingerprint,
    Hello,
    Message,
    Peer,
    PeerGone,
    Status,
    Update,
    Updates,
)
from kvrelay.protocol.switchboard import Switchboard
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.scheduling.workers import WorkerView

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25
SILENT_TICKS = 40  # ticks and not seconds, so that a stall here is not blamed on the workers
MAX_RESUMES = 3  # without a token in between: the request may be what kills the workers


class ServedModel(NamedTuple):
    """What only the workers know about the model."""

    fingerprint: Fingerprint
    pool_tokens: int  # of the smallest decode worker


@dataclass(eq=False)
class Ticket:
    """A job, who is waiting for it, and what has happened to it."""

    job: Job
    listener: Callable[[Update | ApiError], None]
    dispatched_at: float | None = None
    decode_worker: str | None = None
    prefill_worker: str | None = None
    resumes: int = 0
    fruitless_resumes: int = 0


class Cluster:
    def __init__(
        self, options: GatewayOptions, expected: ClusterOptions, on_whole: Callable[[], object]
    ) -> None:
        self.dispatcher = Dispatcher(options.scheduling_policy, options.max_overtake_seconds)
        self._options, self._expected, self._on_whole = options, expected, on_whole
        self._switchboard = Switchboard(self._receive)
        self._tickets: dict[int, Ticket] = {}
        self._silent_ticks: dict[WorkerView, int] = {}
        self._refused: set[str] = set()
        self._fingerprint: Fingerprint | None = None
        self._model: ServedModel | None = None
        self._has_been_whole = False
        self._decode_last_seen = time.monotonic()

    @property
    def is_ready(self) -> bool:
        return self._has_been_whole and bool(self.dispatcher.ready("decode"))

    def check_open(self) -> ServedModel:
        """Raises the error that a new request would get now, if any."""
        if self._model is None:
            raise ApiError(503, "the model is still loading; poll /ready")
        if error := self._outage_error():
            raise error
        if self.dispatcher.num_waiting >= (limit := self._options.max_queued_requests):
            raise ApiError(
                429, f"the queue is full, with {limit} requests waiting", code="queue_full"
            )
        return self._model

    def submit(self, tickets: list[Ticket]) -> None:
        self.check_open()
        now = time.monotonic()
        for ticket in tickets:
            ticket.job.arrived_at = now
            self._tickets[ticket.job.id] = ticket
            self.dispatcher.submit(ticket.job)
        self._dispatch()

    def cancel(self, jobs: list[Job]) -> None:
        """Stops those of the jobs that have not ended."""
        live = [job for job in jobs if job.id in self._tickets]
        for job in live:
            if route := self.dispatcher.routes.get(job):
                self._switchboard.send(route.decode.info.endpoint, Cancel(job.id))
            self._forget(job)
        if live:
            self._dispatch()

    def fail_all(self, error: ApiError) -> None:
        tickets = list(self._tickets.values())
        self.cancel([ticket.job for ticket in tickets])
        for ticket in tickets:
            ticket.listener(error)

    def meet(self, info: Announce) -> None:
        if info.endpoint not in self.dispatcher.workers and info.id not in self._refused:
            worker = self.dispatcher.workers[info.endpoint] = WorkerView(info)
            self._silent_ticks[worker] = 0
            self._switchboard.send(info.endpoint, Hello())

    async def watch_deadlines(self) -> None:
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                for worker in list(self._silent_ticks):
                    self._silent_ticks[worker] += 1
                    if self._silent_ticks[worker] > SILENT_TICKS:
                        self._lose(worker, "it stopped sending heartbeats")
                if error := self._outage_error():
                    self.fail_all(error)
                self._dispatch()
        finally:
            self._switchboard.close()

    def _outage_error(self) -> ApiError | None:
        now, timeout = time.monotonic(), self._options.resume_timeout_seconds
        workers = self.dispatcher.workers.values()
        if any(each.info.role == "decode" and (each.is_ready or each.jobs) for each in workers):
            self._decode_last_seen = now
        if now - self._decode_last_seen <= timeout:
            return None
        return ApiError(503, f"no decode worker has been ready for {timeout:g} s")

    def _dispatch(self) -> None:
        now = time.monotonic()
        for job, route in self.dispatcher.dispatch(now):
            ticket = self._tickets[job.id]
            ticket.dispatched_at = ticket.dispatched_at or now
            ticket.decode_worker = route.decode.info.id
            prefill = route.prefill.info.endpoint if route.prefill else None
            self._switchboard.send(route.decode.info.endpoint, job.message(prefill))

    def _forget(self, job: Job) -> None:
        del self._tickets[job.id]
        self.dispatcher.remove(job)

    def _receive(self, peer: Peer, message: Message | PeerGone, _: memoryview | None) -> None:
        if not (isinstance(peer, str) and (worker := self.dispatcher.workers.get(peer))):
            return
        self._silent_ticks[worker] = 0
        match message:
            case Status():
                self._on_status(worker, message)
            case CacheChanges():
                self.dispatcher.on_cache_changes(worker, message)
            case Updates():
                for update in message.updates:
                    if ticket := self._tickets.get(update.id):
                        self._on_update(ticket, update)
            case PeerGone():
                self._lose(worker, "its connection closed")
        self._dispatch()

    def _on_status(self, worker: WorkerView, status: Status) -> None:
        was_ready, worker.status = worker.is_ready, status
        if was_ready or not worker.is_ready or not status.fingerprint:
            return
        self._fingerprint = self._fingerprint or status.fingerprint
        if differences := status.fingerprint.differences(self._fingerprint):
            self._refused.add(worker.info.id)
            self._lose(worker, f"it runs another model: {differences}")
            return
        decodes, prefills = self.dispatcher.ready("decode"), self.dispatcher.ready("prefill")
        if decodes:
            pages = min(each.capacity.pages for each in decodes)
            self._model = ServedModel(self._fingerprint, pages * self._fingerprint.page_size)
        is_whole = len(decodes) >= self._expected.decode and len(prefills) >= self._expected.prefill
        if is_whole and not self._has_been_whole:
            self._on_whole()
            self._has_been_whole = True

    def _on_update(self, ticket: Ticket, update: Update) -> None:
        job = ticket.job
        if update.error:
            self._forget(job)
            ticket.listener(ApiError(500, f"the worker refused the request: {update.error}"))
            return
        if update.prompt:
            prefill = self.dispatcher.routes[job].prefill
            if prefill and update.prompt.transferred_tokens:
                ticket.prefill_worker = prefill.info.id
            self.dispatcher.on_prompt_done(job)
            job.score_from, ticket.fruitless_resumes = None, 0
        job.output += update.tokens
        if update.finish_reason:
            self._forget(job)
        ticket.listener(update)

    def _lose(self, worker: WorkerView, why: str) -> None:
        if worker.status.state != "draining" or worker.jobs:
            logger.warning("dropped %s: %s", worker.info.id, why)
        del self._silent_ticks[worker]
        self._switchboard.hang_up(worker.info.endpoint)
        for job in self.dispatcher.remove_worker(worker):
            ticket = self._tickets[job.id]
            ticket.resumes += 1
            ticket.fruitless_resumes += 1
            if ticket.fruitless_resumes > MAX_RESUMES:
                self._forget(job)
                died = f"{ticket.fruitless_resumes} decode workers in a row died with this request"
                ticket.listener(ApiError(500, died))

"""The jobs that run on the cluster's workers.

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
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from kvrelay.options import ClusterOptions, GatewayOptions
from kvrelay.protocol.auth import NO_SECRET, Credentials
from kvrelay.protocol.messages import Announce, Cancel, Fingerprint, PromptReport, Update, Updates
from kvrelay_gateway.errors import ApiError, bad_field
from kvrelay_gateway.metrics import GatewayMetrics
from kvrelay_gateway.roster import TICK_SECONDS, Roster
from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.scheduling.workers import WorkerView

logger = logging.getLogger(__name__)

SILENT_TICKS = int(ClusterOptions().heartbeat_timeout_seconds / TICK_SECONDS)
# A job whose workers keep dying may be what kills them. It becomes a suspect, which shares no
# worker with another suspect, so that the jobs that died beside it are cleared. Then it is failed.
SUSPECT_RESUMES = 2
MAX_RESUMES = 3
CLEARING_TOKENS = 16  # from one worker, after which earlier deaths are not held against it


class ServedModel(NamedTuple):
    """What only the workers know about the model."""

    fingerprint: Fingerprint
    pool_tokens: int  # the longest sequence that the smallest decode worker takes
    processors: frozenset[str] = frozenset()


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
    output_at_dispatch: int = 0
    last_output_at: float | None = None


class Cluster:
    def __init__(
        self,
        options: GatewayOptions,
        expected: ClusterOptions,
        on_whole: Callable[[], object],
        credentials: Credentials = NO_SECRET,
        config_digest: str | None = None,
    ) -> None:
        self.dispatcher = Dispatcher(
            options.scheduling_policy, options.max_overtake_seconds, options.fetch_cost
        )
        patience = expected.heartbeat_timeout_seconds
        self.roster = Roster(self.dispatcher, self, credentials, patience, config_digest)
        self.metrics = GatewayMetrics(self.dispatcher)
        self._options, self._expected, self._on_whole = options, expected, on_whole
        self._tickets: dict[int, Ticket] = {}
        self._model: ServedModel | None = None
        self._has_been_whole = False
        self._decode_last_seen = time.monotonic()

    @property
    def is_ready(self) -> bool:
        return self._has_been_whole and bool(self.dispatcher.ready("decode"))

    @property
    def model(self) -> ServedModel | None:
        return self._model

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
                self.roster.send(route.decode, Cancel(job.id))
            self._forget(job)
        if live:
            self._dispatch()

    def fail_all(self, error: ApiError) -> None:
        tickets = list(self._tickets.values())
        self.cancel([ticket.job for ticket in tickets])
        for ticket in tickets:
            ticket.listener(error)

    def meet(self, info: Announce) -> None:
        self.roster.meet(info)

    async def watch_deadlines(self) -> None:
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                self.roster.tick()
                if not self.dispatcher.has_orphans:  # a reply must not change models midway
                    self.roster.release_fingerprint()
                if error := self._outage_error():
                    self.fail_all(error)
                self._dispatch()
                self._fit_to_smaller_workers()
        finally:
            self.roster.close()

    def on_worker_ready(self, fingerprint: Fingerprint) -> None:
        self._measure_pools(fingerprint)
        decodes, prefills = self.dispatcher.ready("decode"), self.dispatcher.ready("prefill")
        is_whole = len(decodes) >= self._expected.decode and len(prefills) >= self._expected.prefill
        if is_whole and not self._has_been_whole:
            self._on_whole()
            self._has_been_whole = True
        self._dispatch()

    def on_worker_lost(self, worker: WorkerView, orphans: list[Job]) -> None:
        if self._model:
            self._measure_pools(self._model.fingerprint)
        for job in orphans:
            ticket = self._tickets[job.id]
            ticket.resumes += 1
            ticket.fruitless_resumes += worker.status.state != "draining"
            job.is_suspect = ticket.fruitless_resumes >= SUSPECT_RESUMES
            if ticket.fruitless_resumes > MAX_RESUMES:
                died = f"{ticket.fruitless_resumes} decode workers in a row died with this request"
                self._fail(job, ApiError(500, died))
            else:
                self.metrics.resumes.inc()
                logger.info("%s: resuming after %d tokens", job.request_id, len(job.output))
        self._dispatch()

    def on_updates(self, updates: Updates) -> None:
        """Every token passes through this loop, so it calls as little as it can."""
        now, has_made_room = time.monotonic(), False
        last_outputs = []
        for update in updates.updates:
            if (ticket := self._tickets.get(update.id)) is None:
                continue
            if update.error:
                self._fail(ticket.job, _worker_error(update.error, update.error_field))
                has_made_room = True
                continue
            if update.prompt:
                self._on_prompt_done(ticket, update.prompt, now)
                has_made_room = True
            last_outputs.append(ticket.last_output_at)
            ticket.last_output_at = now
            self.metrics.num_generated_tokens += len(update.tokens)
            self.dispatcher.on_output(ticket.job, update.tokens)
            if ticket.fruitless_resumes:
                self._clear_if_fruitful(ticket)
            if update.finish_reason:
                self._forget(ticket.job)
                has_made_room = True
            ticket.listener(update)
        for at, streams in groupby(last_outputs):  # most were in the same step last time too
            if at is not None:
                self.metrics.token_gap.observe(now - at, len(list(streams)))
        if has_made_room:
            self._dispatch()

    def _clear_if_fruitful(self, ticket: Ticket) -> None:
        if len(ticket.job.output) - ticket.output_at_dispatch >= CLEARING_TOKENS:
            ticket.fruitless_resumes = 0
            self.dispatcher.clear_suspect(ticket.job)

    def _on_prompt_done(self, ticket: Ticket, report: PromptReport, now: float) -> None:
        job, route = ticket.job, self.dispatcher.routes[ticket.job]
        senders = [
            each
            for each in (route.prefill, route.spare_prefill)
            if each and each.info.endpoint == report.prefill
        ]
        if route.holding and "peer" in report.hit_tokens:
            senders.append(route.holding.worker)
        prefills = (each.info.id for each in senders if each.info.role == "prefill")
        ticket.prefill_worker = next(prefills, ticket.prefill_worker)
        if ticket.last_output_at is None:
            self.metrics.on_first_token(now - job.arrived_at, len(job.prompt), report)
        self.dispatcher.on_prompt_done(job)
        job.score_from = None

    def _measure_pools(self, fingerprint: Fingerprint) -> None:
        if decodes := self.dispatcher.ready("decode"):
            shortest = min(each.max_length(fingerprint.page_size) for each in decodes)
            offered = (name for each in decodes for name in each.status.processors)
            self._model = ServedModel(fingerprint, shortest, frozenset(offered))

    def _fit_to_smaller_workers(self) -> None:
        """A job that was sized for workers that have left would block the queue for ever."""
        decodes = self.dispatcher.ready("decode")
        while decodes and (job := self.dispatcher.next_job(time.monotonic())):
            longest = max(each.max_length(job.page_size) for each in decodes)
            if job.max_length <= longest:
                return
            if job.length < longest:
                job.sampling = replace(job.sampling, max_tokens=longest - len(job.prompt))
            else:
                left = f"the decode workers that are left hold only {longest} tokens"
                self._fail(job, ApiError(503, f"{left}, and this request has {job.length}"))
            self._dispatch()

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
            if ticket.dispatched_at is None:
                ticket.dispatched_at = now
                self.metrics.queue_time.observe(now - job.arrived_at)
            ticket.decode_worker = route.decode.info.id
            ticket.output_at_dispatch = len(job.output)
            self.roster.send(route.decode, route.message(job, is_sealed=True))

    def _fail(self, job: Job, error: ApiError) -> None:
        ticket = self._tickets[job.id]
        self._forget(job)
        ticket.listener(error)

    def _forget(self, job: Job) -> None:
        del self._tickets[job.id]
        self.dispatcher.remove(job)


def _worker_error(problem: str, field: str | None) -> ApiError:
    if field:
        return bad_field(field, problem)
    return ApiError(500, f"the worker failed the request: {problem}")

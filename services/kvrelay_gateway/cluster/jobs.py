"""The jobs that run on the cluster's workers.

1. `submit` queues a request's jobs. Each is sent to a decode worker once there is room.
2. Its updates go to its listener, and it keeps its tokens.
3. If it is preempted, or its worker is lost, it is sent again with those tokens, and goes on.
4. It ends with a finish reason, an error, or `cancel`.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from kvrelay.net.auth import NO_SECRET, Credentials
from kvrelay.options import ClusterOptions, GatewayOptions
from kvrelay.protocol.messages import Cancel, Fingerprint, PromptReport, Updates
from kvrelay_gateway.budget import fits
from kvrelay_gateway.cluster.metrics import GatewayMetrics
from kvrelay_gateway.cluster.registry import TICK_SECONDS, WorkerRegistry
from kvrelay_gateway.errors import ApiError, bad_field
from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from kvrelay_gateway.scheduling.job import Job, JobState
from kvrelay_gateway.scheduling.versions import ready_versions
from kvrelay_gateway.scheduling.workers import WorkerView

logger = logging.getLogger(__name__)

# A job whose workers keep dying may be what kills them. It becomes a suspect, which shares no
# worker with another suspect, so that the jobs that died beside it are cleared. Then it is failed.
SUSPECT_RESUMES = 2
MAX_RESUMES = 3
CLEARING_TOKENS = 16  # from one worker, after which earlier deaths are not held against it


class ServedModel(NamedTuple):
    """It holds what only the workers know about the model."""

    fingerprint: Fingerprint  # of the newest version
    pool_tokens: int  # the longest sequence that the smallest decode worker takes
    processors: frozenset[str] = frozenset()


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
        self.dispatcher.on_preempt = self._on_preempt
        patience = expected.heartbeat_timeout_seconds
        self.registry = WorkerRegistry(self.dispatcher, self, credentials, patience, config_digest)
        self.metrics = GatewayMetrics(self.dispatcher)
        self._options, self._expected, self._on_whole = options, expected, on_whole
        self._jobs: dict[int, Job] = {}  # by id
        self._model: ServedModel | None = None
        self._has_been_whole = False
        self._decode_last_seen = time.monotonic()

    @property
    def is_ready(self) -> bool:
        return self._has_been_whole and bool(self.dispatcher.ready("decode"))

    @property
    def model(self) -> ServedModel | None:
        return self._model

    def check_open(self, tenant: str) -> ServedModel:
        """Raises the error that a new request would get now, if any."""
        if self._model is None:
            raise ApiError(503, "the model is still loading; poll /ready")
        if error := self._outage_error():
            raise error
        limit = self._options.max_queued_requests
        if self.dispatcher.num_waiting >= limit and not fits(
            self.dispatcher.waiting_by_tenant(), tenant, 1, limit
        ):
            raise ApiError(
                429, f"the queue is full, with {limit} requests waiting", code="queue_full"
            )
        return self._model

    def submit(self, jobs: list[Job]) -> None:
        self.check_open(jobs[0].tenant)
        now = time.monotonic()
        for job in jobs:
            job.arrived_at, self._jobs[job.id] = now, job
            self.dispatcher.submit(job)
        self._dispatch()

    def cancel(self, jobs: list[Job]) -> None:
        """Stops those of the jobs that have not ended."""
        live = [job for job in jobs if job.state is not JobState.IDLE]
        for job in live:
            if route := self.dispatcher.routes.get(job):
                self.registry.send(route.decode, Cancel(job.id))
            self._forget(job)
        if live:
            self._dispatch()

    def fail_all(self, error: ApiError) -> None:
        self.cancel(jobs := list(self._jobs.values()))
        for job in jobs:
            job.listener(error)

    async def watch_deadlines(self) -> None:
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                self.registry.tick()
                if error := self._outage_error():
                    self.fail_all(error)
                if self._options.has_tenants:
                    self.dispatcher.yield_to_other_gateways()
                self._dispatch()
                self._give_up_on_stranded()
                self.registry.retire_versions({x.pin.fingerprint for x in self.dispatcher.stranded})
                self._fit_to_smaller_workers()
        finally:
            self.registry.close()

    def on_worker_ready(self) -> None:
        self._measure_pools()
        decodes, prefills = self.dispatcher.ready("decode"), self.dispatcher.ready("prefill")
        is_whole = len(decodes) >= self._expected.decode and len(prefills) >= self._expected.prefill
        if is_whole and not self._has_been_whole:
            self._on_whole()
            self._has_been_whole = True
        self._dispatch()

    def on_worker_lost(self, worker: WorkerView, orphans: list[Job]) -> None:
        self._measure_pools()
        for job in orphans:
            job.resumes += 1
            job.fruitless_resumes += worker.status.state != "draining"
            job.is_suspect = job.fruitless_resumes >= SUSPECT_RESUMES
            if job.fruitless_resumes > MAX_RESUMES:
                died = f"{job.fruitless_resumes} decode workers in a row died with this request"
                self._fail(job, ApiError(500, died))
            else:
                self.metrics.resumes.inc()
                logger.info("%s: resuming after %d tokens", job.request_id, len(job.output))
        self._dispatch()

    def on_updates(self, updates: Updates) -> None:
        """Every token passes through this loop, so it calls as little as it can."""
        now, has_made_room = time.monotonic(), False
        last_outputs, num_tokens = [], 0
        for update in updates.updates:
            if (job := self._jobs.get(update.id)) is None:
                continue
            if update.error:
                self._fail(job, _worker_error(update.error, update.error_field))
                has_made_room = True
                continue
            if update.prompt:
                self._on_prompt_done(job, update.prompt, now)
                job.last_updates.append(update)
                has_made_room = True
            last_outputs.append(job.last_output_at)
            job.last_output_at, job.last_updates[-1] = now, update
            job.drafted_tokens += update.drafted
            num_tokens += len(update.tokens)
            self.dispatcher.on_output(job, update.tokens)
            if job.fruitless_resumes:
                self._clear_if_fruitful(job)
            if update.finish_reason:
                self._forget(job)
                has_made_room = True
            job.listener(update)
        self.metrics.num_generated_tokens += num_tokens
        for at, streams in groupby(last_outputs):  # most were in the same step last time too
            if at is not None:
                self.metrics.token_gap.observe(now - at, len(list(streams)))
        if has_made_room:
            self._dispatch()

    def _on_preempt(self, job: Job, worker: WorkerView) -> None:
        self.registry.send(worker, Cancel(job.id))
        del self._jobs[job.id]
        job.renew_id()
        self._jobs[job.id] = job
        self.metrics.preemptions.inc()

    def _clear_if_fruitful(self, job: Job) -> None:
        if len(job.output) - job.output_at_dispatch >= CLEARING_TOKENS:
            job.fruitless_resumes = 0
            self.dispatcher.clear_suspect(job)

    def _on_prompt_done(self, job: Job, report: PromptReport, now: float) -> None:
        route = self.dispatcher.routes[job]
        senders = [
            each
            for each in (route.prefill, route.spare_prefill)
            if each and each.info.endpoint == report.prefill
        ]
        if route.holding and "peer" in report.hit_tokens:
            senders.append(route.holding.worker)
        prefills = (each.info.id for each in senders if each.info.role == "prefill")
        job.prefill_worker = next(prefills, job.prefill_worker)
        if job.report is None:
            job.report, job.first_output_at = report, now
            self.metrics.on_first_token(now - job.arrived_at, len(job.prompt), report)
        self.dispatcher.on_prompt_done(job)
        job.end_scoring()

    def _measure_pools(self) -> None:
        if newest := next(iter(ready_versions(self.dispatcher.workers.values())), None):
            decodes = self.dispatcher.ready("decode")
            shortest = min(each.max_length(newest.page_size) for each in decodes)
            offered = (name for each in decodes for name in each.status.processors)
            self._model = ServedModel(newest, shortest, frozenset(offered))

    def _fit_to_smaller_workers(self) -> None:
        """A job that was sized for workers that have left would block its queue for ever."""
        while any(map(self._fit, self.dispatcher.next_jobs(time.monotonic()))):
            self._dispatch()

    def _fit(self, job: Job) -> bool:
        """Returns whether it had to shorten or fail the job."""
        decodes = self.dispatcher.ready("decode")
        if job.pin.holders:
            decodes = [each for each in decodes if each.status.fingerprint == job.pin.fingerprint]
        longest = max((each.max_length(job.page_size) for each in decodes), default=job.max_length)
        if job.max_length <= longest:
            return False
        if job.length < longest:
            job.sampling = replace(job.sampling, max_tokens=longest - len(job.prompt))
        else:
            left = f"the decode workers that are left hold only {longest} tokens"
            self._fail(job, ApiError(503, f"{left}, and this request has {job.length}"))
        return True

    def _give_up_on_stranded(self) -> None:
        now, timeout = time.monotonic(), self._options.resume_timeout_seconds
        for job, since in list(self.dispatcher.stranded.items()):
            if now - since > timeout:
                problem = f"no decode worker has been ready for {timeout:g} s"
                self._fail(job, ApiError(503, f"{problem} with the weights that began this reply"))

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
            if job.dispatched_at is None:
                job.dispatched_at = now
                self.metrics.queue_time.observe(now - job.arrived_at)
            job.decode_worker = route.decode.info.id
            self.registry.send(route.decode, route.message(job, is_preencoded=True))

    def _fail(self, job: Job, error: ApiError) -> None:
        self._forget(job)
        job.listener(error)

    def _forget(self, job: Job) -> None:
        del self._jobs[job.id]
        self.dispatcher.remove(job)


def _worker_error(problem: str, field: str | None) -> ApiError:
    if field:
        return bad_field(field, problem)
    return ApiError(500, f"the worker failed the request: {problem}")

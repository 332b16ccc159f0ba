"""Moves jobs from the queue to workers, and keeps the books.

A job's pages are booked on its workers when it is dispatched, and count as cached from then on.
So jobs that share its cold prefix rise to the front and follow it to the same workers, where they
wait for its pages instead of computing them again.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from kvrelay.options import Policy
from kvrelay.protocol.messages import CacheChanges, Role
from kvrelay_gateway.scheduling.chains import Chains
from kvrelay_gateway.scheduling.job import LOOKAHEAD_TOKENS, Job, JobState
from kvrelay_gateway.scheduling.queue import WaitingQueue
from kvrelay_gateway.scheduling.routing import FETCH_COST, Route, choose_route, has_room
from kvrelay_gateway.scheduling.workers import WorkerView, discount


class HeldPages:
    """These are the pages that some worker has, or soon will."""

    def __init__(self) -> None:
        self.cached: Counter[bytes] = Counter()  # by how many workers
        self.booked = Chains()

    def __contains__(self, name: object) -> bool:
        return name in self.cached or name in self.booked


class Dispatcher:
    def __init__(
        self, policy: Policy, max_overtake_seconds: float, fetch_cost: float = FETCH_COST
    ) -> None:
        self.workers: dict[str, WorkerView] = {}  # by endpoint
        self.routes: dict[Job, Route] = {}
        self.held = HeldPages()
        self._queue = WaitingQueue(policy, max_overtake_seconds, self.held)
        self._orphans: dict[Job, None] = {}  # in order
        self._fetch_cost = fetch_cost
        self._choices = itertools.count(1)

    @property
    def num_waiting(self) -> int:
        return len(self._queue) + len(self._orphans)

    @property
    def has_orphans(self) -> bool:
        return bool(self._orphans)

    def ready(self, role: Role) -> list[WorkerView]:
        return [each for each in self.workers.values() if each.info.role == role and each.is_ready]

    def submit(self, job: Job) -> None:
        job.state = JobState.QUEUED
        self._queue.add(job)

    def next_job(self, now: float) -> Job | None:
        """A suspect that must wait for another suspect holds up nobody."""
        if self._orphans:
            takes_suspect = any(not each.suspect for each in self.ready("decode"))
            for job in self._orphans:
                if takes_suspect or not job.is_suspect:
                    return job
        return self._queue.first(now)

    def route(
        self, job: Job, decodes: list[WorkerView], prefills: list[WorkerView]
    ) -> Route | None:
        return choose_route(job, decodes, prefills, self._fetch_cost)

    def dispatch(self, now: float) -> Iterator[tuple[Job, Route]]:
        """Releases jobs in order. One that has no room yet is never passed by a smaller one."""
        if not self.num_waiting:
            return
        decodes, prefills = self.ready("decode"), self.ready("prefill")
        while job := self.next_job(now):
            if not (route := self.route(job, decodes, prefills)):
                return
            self.remove(job)
            job.state, self.routes[job] = JobState.PREFILLING, route
            self._book(route.decode, job, job.names)
            route.decode.backlog_tokens += route.decode_tokens
            route.decode.stream_pages += len(job.names)
            self._book_private(job, job.private_pages)
            if job.is_suspect:
                route.decode.suspect = job
            if route.prefill and route.is_handed_off:
                self._book(route.prefill, job, job.names[: job.num_reusable])
                route.prefill.backlog_tokens += route.prefill_tokens
            yield job, route

    def on_prompt_done(self, job: Job) -> None:
        if job.state is not JobState.PREFILLING:
            return
        job.state, route = JobState.DECODING, self.routes[job]
        route.decode.backlog_tokens -= route.decode_tokens
        if route.prefill and route.is_handed_off:
            self._unbook(route.prefill, job, job.names[: job.num_reusable])
            route.prefill.backlog_tokens -= route.prefill_tokens

    def on_output(self, job: Job, tokens: list[int]) -> None:
        job.output += tokens
        last_booked = len(job.prompt) + len(job.output) + LOOKAHEAD_TOKENS - 1
        if last_booked % job.page_size < len(tokens):  # reaches a new page
            self._book_private(job, job.private_pages)

    def clear_suspect(self, job: Job) -> None:
        job.is_suspect = False
        if (decode := self.routes[job].decode).suspect is job:
            decode.suspect = None

    def queued_prompt_tokens(self, now: float, sample: int | None = None) -> int:
        """Counts the prompt tokens that wait to be computed, on workers or here.

        The queue counts only while decode has room, since otherwise more prefill would not help.
        With `sample`, a longer queue is estimated from that many of its oldest jobs.
        """
        owed = sum(each.backlog_tokens for each in self.workers.values())
        job = self.next_job(now)
        if not job or not any(has_room(each, job) for each in self.ready("decode")):
            return owed
        jobs = list(itertools.islice(itertools.chain(self._orphans, self._queue), sample))
        prompts = {id(each.names): each for each in jobs}  # one of n
        queued = sum(each.tokens_after(each.pages_in(self.held)) for each in prompts.values())
        return owed + queued * self.num_waiting // len(jobs)

    def remove(self, job: Job) -> None:
        """Forgets a job, whether it waits or runs."""
        if job.state is JobState.QUEUED:
            self._queue.remove(job)
        elif job.state is JobState.ORPHANED:
            del self._orphans[job]
        else:
            self.on_prompt_done(job)
            self._book_private(job, 0)
            decode = self.routes.pop(job).decode
            decode.stream_pages -= len(job.names)
            if decode.suspect is job:
                decode.suspect = None
            self._unbook(decode, job, job.names)
        job.state = JobState.IDLE

    def on_cache_changes(self, worker: WorkerView, changes: CacheChanges) -> None:
        stored = set(changes.stored)
        if changes.is_listing:
            evicted = worker.cached - stored
        else:
            evicted = worker.cached.intersection(changes.evicted)
        stored = stored - worker.cached
        worker.cached -= evicted
        worker.cached |= stored
        discount(self.held.cached, evicted)
        self.held.cached.update(stored)
        self._queue.on_pages_held(stored)

    def remove_worker(self, worker: WorkerView) -> list[Job]:
        """Returns the jobs that lost their decode worker, which now wait for another."""
        del self.workers[worker.info.endpoint]
        discount(self.held.cached, worker.cached)
        orphans = [job for job, route in self.routes.items() if route.decode is worker]
        for job in orphans:
            self.remove(job)
            job.state, self._orphans[job] = JobState.ORPHANED, None
        return orphans

    def _book(self, worker: WorkerView, job: Job, names: Sequence[bytes]) -> None:
        worker.jobs.add(job)
        worker.last_chosen = next(self._choices)
        worker.booked.add_chain(names)
        self._queue.on_pages_held(self.held.booked.add_chain(names))

    def _book_private(self, job: Job, pages: int) -> None:
        decode, more = self.routes[job].decode, pages - job.booked_private_pages
        job.booked_private_pages = pages
        decode.private_pages += more
        decode.stream_pages += more

    def _unbook(self, worker: WorkerView, job: Job, names: Sequence[bytes]) -> None:
        worker.jobs.remove(job)
        worker.booked.remove_chain(names)
        self.held.booked.remove_chain(names)

"""Moves jobs from the queue to workers, and keeps the books.

A job's pages are booked on its workers when it is dispatched, and count as cached from then on.
So jobs that share its cold prefix rise to the front and follow it to the same workers, where they
wait for its pages instead of computing them again.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from kvrelay.options import Policy
from kvrelay.protocol.messages import CacheChanges, Role
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.scheduling.queue import WaitingQueue
from kvrelay_gateway.scheduling.routing import Route, choose_route
from kvrelay_gateway.scheduling.workers import WorkerView, discount


class Dispatcher:
    def __init__(self, policy: Policy, max_overtake_seconds: float) -> None:
        self.workers: dict[str, WorkerView] = {}  # by endpoint
        self.routes: dict[Job, Route] = {}
        self._held: Counter[bytes] = Counter()  # over every worker's cache and bookings
        self._queue = WaitingQueue(policy, max_overtake_seconds, self._held)
        self._orphans: dict[Job, None] = {}  # admitted once already, so they go first
        self._in_prompt: set[Job] = set()

    @property
    def num_waiting(self) -> int:
        return len(self._queue) + len(self._orphans)

    def ready(self, role: Role) -> list[WorkerView]:
        return [each for each in self.workers.values() if each.info.role == role and each.is_ready]

    def submit(self, job: Job) -> None:
        self._queue.add(job)

    def dispatch(self, now: float) -> Iterator[tuple[Job, Route]]:
        """Releases jobs in order. One that has no room yet is never passed by a smaller one."""
        decodes, prefills = self.ready("decode"), self.ready("prefill")
        while job := next(iter(self._orphans), None) or self._queue.first(now):
            if not (route := choose_route(job, decodes, prefills)):
                return
            self.remove(job)
            self.routes[job] = route
            self._in_prompt.add(job)
            self._book(route.decode, job, job.names)
            route.decode.backlog_tokens += route.decode_tokens
            if route.prefill and route.is_handed_off:
                self._book(route.prefill, job, job.names[: job.num_reusable])
                route.prefill.backlog_tokens += route.prefill_tokens
            yield job, route

    def on_prompt_done(self, job: Job) -> None:
        if job not in self._in_prompt:
            return
        self._in_prompt.remove(job)
        route = self.routes[job]
        route.decode.backlog_tokens -= route.decode_tokens
        if route.prefill and route.is_handed_off:
            self._unbook(route.prefill, job, job.names[: job.num_reusable])
            route.prefill.backlog_tokens -= route.prefill_tokens

    def remove(self, job: Job) -> None:
        """Forgets a job, whether it waits or runs."""
        if job in self._queue:
            self._queue.remove(job)
        elif job in self._orphans:
            del self._orphans[job]
        else:
            self.on_prompt_done(job)
            self._unbook(self.routes.pop(job).decode, job, job.names)

    def on_cache_changes(self, worker: WorkerView, changes: CacheChanges) -> None:
        evicted = worker.cached.intersection(changes.evicted)
        stored = set(changes.stored) - worker.cached
        worker.cached -= evicted
        worker.cached |= stored
        discount(self._held, evicted)
        self._held.update(stored)
        self._queue.on_pages_held(stored)

    def remove_worker(self, worker: WorkerView) -> list[Job]:
        """Returns the jobs that lost their decode worker, which now wait for another."""
        del self.workers[worker.info.endpoint]
        discount(self._held, worker.cached)
        orphans = [job for job, route in self.routes.items() if route.decode is worker]
        for job in orphans:
            self.remove(job)
            self._orphans[job] = None
        return orphans

    def _book(self, worker: WorkerView, job: Job, names: Sequence[bytes]) -> None:
        worker.jobs.add(job)
        worker.booked.update(names)
        self._held.update(names)
        self._queue.on_pages_held(names)

    def _unbook(self, worker: WorkerView, job: Job, names: Sequence[bytes]) -> None:
        worker.jobs.remove(job)
        discount(worker.booked, names)
        discount(self._held, names)

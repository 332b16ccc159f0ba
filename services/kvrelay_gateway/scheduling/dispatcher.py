"""Moves jobs from the queue to workers, and keeps the books.

A job's pages are booked on its workers when it is dispatched, and count as cached from then on.
So jobs that share its cold prefix rise to the front and follow it to the same workers, where they
wait for its pages instead of computing them again.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from kvrelay.options import Policy
from kvrelay.protocol.messages import CacheChanges, Fingerprint, Role
from kvrelay_gateway.scheduling.chains import Chains
from kvrelay_gateway.scheduling.job import LOOKAHEAD_TOKENS, Job, JobState
from kvrelay_gateway.scheduling.queue import WaitingQueue
from kvrelay_gateway.scheduling.routing import (
    FETCH_COST,
    Route,
    choose_route,
    could_take,
    has_room,
    is_held_back,
)
from kvrelay_gateway.scheduling.tenants import Room, Tenant, choose_victim
from kvrelay_gateway.scheduling.versions import Version, ready_versions
from kvrelay_gateway.scheduling.workers import WorkerView, discount

MAX_QUEUED_BRANCHES = 4  # of one prompt, at each of which a worker is asked for a snapshot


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
        self.tenants: dict[str, Tenant] = {}  # those that have a job waiting or running
        self.stranded: dict[Job, float] = {}  # and since when
        self.held = HeldPages()
        # It must stop the job on that worker.
        self.on_preempt: Callable[[Job, WorkerView], None] = lambda job, worker: None
        self._new_queue = partial(WaitingQueue, policy, max_overtake_seconds, self.held)
        self._fetch_cost = fetch_cost
        self._queued = Chains()  # the prompts of the queued jobs that have `branches`
        self._turns = itertools.count(1)
        # The versions that were ready when `stranded` was last brought up to date.
        self._known_versions: set[Fingerprint | None] | None = None

    @property
    def num_waiting(self) -> int:
        return sum(each.num_waiting for each in self.tenants.values()) + len(self.stranded)

    def waiting_by_tenant(self) -> Counter[str]:
        queued = Counter({name: each.num_waiting for name, each in self.tenants.items()})
        return queued + Counter(job.tenant for job in self.stranded)

    def ready(self, role: Role) -> list[WorkerView]:
        return [each for each in self.workers.values() if each.info.role == role and each.is_ready]

    def next_jobs(self, now: float) -> list[Job]:
        """Returns the job that each tenant would start next."""
        decodes = self.ready("decode")
        return [job for each in self.tenants.values() if (job := each.next_job(now, decodes))]

    def submit(self, job: Job) -> None:
        job.state = JobState.QUEUED
        self._tenant_of(job).queue.add(job)
        if job.branches is not None:
            self._queued.add_chain(job.names)

    def route(
        self, job: Job, decodes: list[WorkerView], prefills: list[WorkerView]
    ) -> Route | None:
        return choose_route(job, decodes, prefills, self._fetch_cost)

    def dispatch(self, now: float) -> Iterator[tuple[Job, Route]]:
        """Releases each tenant's jobs in order, always from the tenant with the least share.

        A job that has no room yet is never passed by a smaller one. One that only waits for its
        own tenant's prompts to be computed lets other tenants' jobs pass.
        """
        if not self.num_waiting:
            return
        versions = ready_versions(self.workers.values())
        self._sort_out_stranded(versions.keys(), now)
        yield from self._send_stranded_to_draining_workers()
        decodes = [worker for each in versions.values() for worker in each.decodes]
        room = Room.of(decodes if len(self.tenants) > 1 else ())
        passed: set[Tenant] = set()
        while versions and (tenant := self._neediest(room, passed)):
            if not (job := tenant.next_job(now, decodes)):
                passed.add(tenant)
                continue
            pin = job.pin
            allowed = {k: v for k, v in versions.items() if not pin.holders or k == pin.fingerprint}
            route = self._first_route(job, allowed.values())
            if not route and not any(has_room(x, job) for v in allowed.values() for x in v.decodes):
                route = self._route_by_preempting(job, allowed.values(), room)
                if not route:
                    versions = {k: v for k, v in versions.items() if k not in allowed}
            if route:
                self._start(job, route)
                yield job, route
            else:
                passed.add(tenant)

    def yield_to_other_gateways(self) -> None:
        """Preempts wherever another gateway's job would otherwise wait for this one's to end."""
        decodes = self.ready("decode")
        room = Room.of(decodes)
        for worker in decodes:
            while worker.is_overbooked:
                tenants = {self.tenants[job.tenant] for job in worker.jobs}
                largest = max(tenants, key=lambda each: each.share(room))
                self._preempt(largest.cheapest_to_preempt([worker])[0])

    def on_prompt_done(self, job: Job) -> None:
        if job.state is not JobState.PREFILLING:
            return
        job.state, route = JobState.DECODING, self.routes[job]
        route.decode.add_backlog(job.tenant, -route.decode_tokens)
        if route.prefill and route.is_handed_off:
            self._unbook(route.prefill, job, job.names[: job.num_reusable])
            route.prefill.add_backlog(job.tenant, -route.prefill_tokens)

    def on_output(self, job: Job, tokens: list[int]) -> None:
        job.output += tokens
        last_booked = len(job.prompt) + len(job.output) + LOOKAHEAD_TOKENS - 1
        if last_booked % job.page_size < len(tokens):  # reaches a new page
            self._book_private(job, job.private_pages)

    def clear_suspect(self, job: Job) -> None:
        job.is_suspect = False
        if (decode := self.routes[job].decode).suspect is job:
            decode.suspect = None

    def remove(self, job: Job) -> None:
        """Forgets a job, whether it waits or runs."""
        self._take_out(job)
        if (tenant := self.tenants.get(job.tenant)) and not (tenant.running or tenant.num_waiting):
            del self.tenants[job.tenant]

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
        self._on_pages_held(stored)

    def remove_worker(self, worker: WorkerView) -> list[Job]:
        """Returns the jobs that lost their decode worker, which now wait for another."""
        del self.workers[worker.info.endpoint]
        discount(self.held.cached, worker.cached)
        orphans = [job for job, route in self.routes.items() if route.decode is worker]
        for job in orphans:
            self._interrupt(job)
        self._known_versions = None
        return orphans

    def _tenant_of(self, job: Job) -> Tenant:
        if job.tenant not in self.tenants:
            self.tenants[job.tenant] = Tenant(self._new_queue(), next(self._turns))
        return self.tenants[job.tenant]

    def _neediest(self, room: Room, passed: Collection[Tenant]) -> Tenant | None:
        waiting = [x for x in self.tenants.values() if x.num_waiting and x not in passed]
        if len(waiting) > 1:
            return min(waiting, key=lambda each: (each.share(room), each.last_turn))
        return waiting[0] if waiting else None

    def _first_route(self, job: Job, versions: Collection[Version]) -> Route | None:
        return next(filter(None, (self.route(job, *each) for each in versions)), None)

    def _route_by_preempting(
        self, job: Job, versions: Collection[Version], room: Room
    ) -> Route | None:
        owner = self.tenants[job.tenant]
        if not (others := [each for each in self.tenants.values() if each is not owner]):
            return None
        unhindered = (each for each in versions if not is_held_back(job, *each))
        workers = {x for each in unhindered for x in each.decodes if could_take(x, job)}
        while victim := choose_victim(job, owner, others, workers, room):
            workers = {worker := self.routes[victim].decode}  # the room must be in one place
            self._preempt(victim)
            if has_room(worker, job):
                return self._first_route(job, versions)
        return None

    def _sort_out_stranded(self, versions: Collection[Fingerprint | None], now: float) -> None:
        """Sets aside the jobs that no ready worker can run, so that they hold up no other."""
        if self._known_versions == set(versions):
            return
        self._known_versions = set(versions)
        queued = [job for x in self.tenants.values() for job in (*x.interrupted, *x.queue)]
        for job in (*self.stranded, *queued):
            is_stranded = job.pin.holders and job.pin.fingerprint not in versions
            if is_stranded and job not in self.stranded:
                self.remove(job)
                job.state, self.stranded[job] = JobState.STRANDED, now
            elif not is_stranded and job in self.stranded:
                self._interrupt(job)

    def _send_stranded_to_draining_workers(self) -> Iterator[tuple[Job, Route]]:
        """They go whether or not there is room, since a draining worker exits once it is idle."""
        if not self.stranded:
            return
        decodes = (each for each in self.workers.values() if each.info.role == "decode")
        draining = [each for each in decodes if each.status.state == "draining"]
        for job in list(self.stranded) if draining else ():
            same = (each for each in draining if each.status.fingerprint == job.pin.fingerprint)
            if able := [each for each in same if could_take(each, job)]:
                worker = min(able, key=lambda each: len(each.jobs))
                self._start(job, route := Route(worker, job.tokens_after(job.pages_in(worker))))
                yield job, route

    def _start(self, job: Job, route: Route) -> None:
        if job.branches is not None and job.state is JobState.QUEUED:
            queued = self._queued.branches(job.names)[-MAX_QUEUED_BRANCHES:]
            job.branches = (*job.branches, *queued, job.pages_in(self.held))
        self._take_out(job)
        tenant, decode = self._tenant_of(job), route.decode
        job.state, self.routes[job] = JobState.PREFILLING, route
        job.output_at_dispatch = len(job.output)
        job.pin.fingerprint = decode.status.fingerprint
        job.pin.holders += not job.output
        tenant.running[job], tenant.last_turn = decode, next(self._turns)
        tenant.prompt_pages.add_chain(job.names)
        self._book(decode, job, job.names)
        decode.add_backlog(job.tenant, route.decode_tokens)
        decode.stream_pages += len(job.names)
        self._book_private(job, job.private_pages)
        if job.is_suspect:
            decode.suspect = job
        if route.prefill and route.is_handed_off:
            self._book(route.prefill, job, job.names[: job.num_reusable])
            route.prefill.add_backlog(job.tenant, route.prefill_tokens)

    def _preempt(self, job: Job) -> None:
        self.on_preempt(job, self.routes[job].decode)
        self._interrupt(job)
        job.preemptions += 1
        self.tenants[job.tenant].last_turn = next(self._turns)

    def _interrupt(self, job: Job) -> None:
        job.pin.holders -= job in self.routes and not job.output
        self._take_out(job)
        job.state, self._tenant_of(job).interrupted[job] = JobState.INTERRUPTED, None

    def _take_out(self, job: Job) -> None:
        if job.state is JobState.STRANDED:
            del self.stranded[job]
        elif job.state is JobState.QUEUED:
            self.tenants[job.tenant].queue.remove(job)
            if job.branches is not None:
                self._queued.remove_chain(job.names)
        elif job.state is JobState.INTERRUPTED:
            del self.tenants[job.tenant].interrupted[job]
        else:
            self.on_prompt_done(job)
            self._book_private(job, 0)
            tenant, decode = self.tenants[job.tenant], self.routes.pop(job).decode
            del tenant.running[job]
            tenant.prompt_pages.remove_chain(job.names)
            decode.stream_pages -= len(job.names)
            if decode.suspect is job:
                decode.suspect = None
            self._unbook(decode, job, job.names)
        job.state = JobState.IDLE

    def _book(self, worker: WorkerView, job: Job, names: Sequence[bytes]) -> None:
        worker.jobs.add(job)
        worker.last_chosen = next(self._turns)
        worker.booked.add_chain(names)
        self._on_pages_held(self.held.booked.add_chain(names))

    def _book_private(self, job: Job, pages: int) -> None:
        decode, more = self.routes[job].decode, pages - job.booked_private_pages
        job.booked_private_pages = pages
        decode.private_pages += more
        decode.stream_pages += more
        self.tenants[job.tenant].private_pages += more

    def _unbook(self, worker: WorkerView, job: Job, names: Sequence[bytes]) -> None:
        worker.jobs.remove(job)
        worker.booked.remove_chain(names)
        self.held.booked.remove_chain(names)

    def _on_pages_held(self, names: Collection[bytes]) -> None:
        for tenant in self.tenants.values():
            tenant.queue.on_pages_held(names)

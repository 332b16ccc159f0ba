"""The waiting queue, kept in order as caches change, without ever being sorted.

A job's rank can only improve when the first page that it lacks appears, so it watches that one
name. Evictions only worsen ranks, and are noticed when a job reaches the front.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from kvrelay.options import Policy
from kvrelay_gateway.scheduling.job import Job


class _Rank(NamedTuple):
    """A lower rank goes first."""

    priority: int
    minus_cached_pages: int
    arrival: int
    job: Job


class WaitingQueue:
    def __init__(self, policy: Policy, max_overtake_seconds: float, held: Container[bytes]) -> None:
        self._policy = policy
        self._max_overtake_seconds = max_overtake_seconds
        self._held = held
        self._arrivals = itertools.count()
        self._ranks: OrderedDict[Job, _Rank] = OrderedDict()  # in order of arrival
        self._with_deadline: OrderedDict[Job, None] = OrderedDict()  # likewise
        self._heap: list[_Rank] = []  # also holds ranks that are outdated
        self._watchers: dict[bytes, set[Job]] = {}

    def __len__(self) -> int:
        return len(self._ranks)

    def __contains__(self, job: Job) -> bool:
        return job in self._ranks

    def __iter__(self) -> Iterator[Job]:
        return iter(self._ranks)

    def add(self, job: Job) -> None:
        self._rank(job, next(self._arrivals))
        if not job.can_wait:
            self._with_deadline[job] = None

    def remove(self, job: Job) -> None:
        self._unwatch(self._ranks.pop(job))
        self._with_deadline.pop(job, None)
        self._drop_outdated_ranks()

    def on_pages_held(self, names: Iterable[bytes]) -> None:
        """Call it once names have been added to `held`."""
        for name in list(filter(self._watchers.__contains__, names)) if self._watchers else ():
            for job in self._watchers.pop(name, ()):
                self._rank(job, self._ranks[job].arrival)
        self._drop_outdated_ranks()

    def first(self, now: float) -> Job | None:
        if not self._ranks:
            return None
        oldest = next(iter(self._with_deadline), None)
        if oldest and now - oldest.arrived_at >= self._max_overtake_seconds:
            return oldest
        while True:
            rank = self._heap[0]
            if self._ranks.get(rank.job) is not rank:
                heapq.heappop(self._heap)
            elif self._cached_pages(rank.job) == -rank.minus_cached_pages:
                return rank.job
            else:
                heapq.heappop(self._heap)
                self._unwatch(rank)
                self._rank(rank.job, rank.arrival)

    def _cached_pages(self, job: Job) -> int:
        return job.pages_in(self._held) if self._policy == "lpm" else 0

    def _rank(self, job: Job, arrival: int) -> None:
        priority = 0 if self._policy == "fcfs" else job.priority
        rank = self._ranks[job] = _Rank(priority, -self._cached_pages(job), arrival, job)
        heapq.heappush(self._heap, rank)
        if name := self._watched_name(rank):
            self._watchers.setdefault(name, set()).add(job)

    def _watched_name(self, rank: _Rank) -> bytes | None:
        page = -rank.minus_cached_pages
        is_watching = self._policy == "lpm" and page < rank.job.num_reusable
        return rank.job.names[page] if is_watching else None

    def _unwatch(self, rank: _Rank) -> None:
        if name := self._watched_name(rank):
            self._watchers[name].remove(rank.job)
            if not self._watchers[name]:
                del self._watchers[name]

    def _drop_outdated_ranks(self) -> None:
        if len(self._heap) > 2 * len(self._ranks):
            self._heap = list(self._ranks.values())
            heapq.heapify(self._heap)

"""Fair shares. A tenant is an API key, or all callers together if shares are off.

A tenant's share is the larger of its parts of the decode workers' slots and pages, as in dominant
resource fairness. The tenant with the least goes next, and may preempt one that has more.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay_gateway.scheduling.chains import Chains
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.scheduling.queue import WaitingQueue
from kvrelay_gateway.scheduling.workers import WorkerView

# Where room cannot be divided, as with more tenants than slots, jobs take turns of this length.
TURN_TOKENS = 64


class Room(NamedTuple):
    """It is what some decode workers have, all together."""

    slots: int
    pages: int

    @classmethod
    def of(cls, decodes: Collection[WorkerView]) -> "Room":
        slots = sum(each.capacity.sequences for each in decodes)
        return cls(slots or 1, sum(each.capacity.pages for each in decodes) or 1)


@dataclass(eq=False)
class Tenant:
    queue: WaitingQueue
    last_turn: int  # of equal shares, the lowest goes first
    interrupted: dict[Job, None] = field(default_factory=dict)  # in order
    running: dict[Job, WorkerView] = field(default_factory=dict)  # oldest first
    prompt_pages: Chains = field(default_factory=Chains)
    private_pages: int = 0

    @property
    def num_waiting(self) -> int:
        return len(self.interrupted) + len(self.queue)

    def next_job(self, now: float, decodes: Iterable[WorkerView]) -> Job | None:
        """A suspect that must wait for another suspect holds up nobody."""
        if self.interrupted:
            takes_suspect = any(not each.suspect for each in decodes)
            for job in self.interrupted:
                if takes_suspect or not job.is_suspect:
                    return job
        return self.queue.first(now)

    def share(self, room: Room, plus: Job | None = None, minus: Job | None = None) -> float:
        """A job is taken to share no page, which errs on the side of not preempting."""
        slots, pages = len(self.running), len(self.prompt_pages) + self.private_pages
        for job, sign in ((plus, 1), (minus, -1)):
            if job:
                slots += sign
                pages += sign * (len(job.names) + job.private_pages)
        return max(slots / room.slots, pages / room.pages)

    def cheapest_to_preempt(self, workers: Collection[WorkerView]) -> list[Job]:
        """Lists its jobs on those workers: the least urgent first, and of those the youngest."""
        jobs = (job for job, worker in reversed(self.running.items()) if worker in workers)
        return sorted(jobs, key=lambda job: -job.priority)


def choose_victim(
    job: Job, owner: Tenant, tenants: Iterable[Tenant], workers: Collection[WorkerView], room: Room
) -> Job | None:
    """Returns a job on one of `workers` that should make way for `job`, which is `owner`'s.

    Its tenant must be left with at least what `owner` will have, or the two would preempt each
    other without end. An owner that has nothing may also take any job that has had its turn.
    """
    wanted = owner.share(room, plus=job)
    for tenant in sorted(tenants, key=lambda each: -each.share(room)):
        if owner.running and tenant.share(room) <= wanted:
            return None
        for victim in tenant.cheapest_to_preempt(workers):
            has_had_turn = len(victim.output) - victim.output_at_dispatch >= TURN_TOKENS
            if tenant.share(room, minus=victim) >= wanted or (has_had_turn and not owner.running):
                return victim
    return None

"""The gateway's picture of a worker: what it has cached, and what has been booked on it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvrelay.protocol.messages import Announce, Capacity, Status
from kvrelay_gateway.scheduling.job import Job


def discount(counts: Counter[bytes], names: Iterable[bytes]) -> None:
    """Counts each name once less. A name at zero is removed, so that `in` stays meaningful."""
    for name in names:
        if counts[name] == 1:
            counts.pop(name)
        else:
            counts[name] -= 1


@dataclass(eq=False)
class WorkerView:
    info: Announce
    status: Status = field(default_factory=Status)
    cached: set[bytes] = field(default_factory=set)
    booked: Counter[bytes] = field(default_factory=Counter)  # pages that it has, or soon will
    jobs: set[Job] = field(default_factory=set)
    backlog_tokens: int = 0  # prompt tokens that it has been given and has not computed yet

    def __contains__(self, name: object) -> bool:
        return name in self.cached or name in self.booked

    @property
    def is_ready(self) -> bool:
        return self.status.state == "ready"

    @property
    def capacity(self) -> Capacity:
        assert self.status.capacity is not None, "a worker that has been ready has one"
        return self.status.capacity

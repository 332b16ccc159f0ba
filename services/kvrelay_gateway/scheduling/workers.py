"""The gateway's picture of a worker: what it has cached, and what has been booked on it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvrelay.protocol.images import SentPixels
from kvrelay.protocol.messages import Adapter, Announce, Capacity, Load, Status
from kvrelay_gateway.scheduling.chains import Chains
from kvrelay_gateway.scheduling.job import Job


def discount(counts: Counter[bytes], names: Iterable[bytes]) -> None:
    """Counts each name once less. A name at zero is removed, so that `in` stays meaningful."""
    pop = counts.pop
    # Not `counts[name] = ...`, which takes four times as long on a Counter as on a dict.
    dict.update(counts, {name: left for name in names if (left := pop(name) - 1)})


@dataclass(eq=False)
class WorkerView:
    info: Announce
    status: Status = field(default_factory=Status)
    cached: set[bytes] = field(default_factory=set)
    booked: Chains = field(default_factory=Chains)  # pages that it has, or soon will
    jobs: set[Job] = field(default_factory=set)
    backlog_tokens: int = 0  # prompt tokens that it has been given and has not computed yet
    backlog_by_tenant: Counter[str] = field(default_factory=Counter)
    private_pages: int = 0  # of its jobs, beyond `booked`
    stream_pages: int = 0  # all of each of its jobs' pages, shared or not
    suspect: Job | None = None
    last_chosen: int = 0
    cache_version: int = 0
    sent_pixels: SentPixels = field(default_factory=SentPixels)

    def __contains__(self, name: object) -> bool:
        return name in self.cached or name in self.booked

    @property
    def is_ready(self) -> bool:
        return self.status.state == "ready"

    @property
    def capacity(self) -> Capacity:
        assert self.status.capacity is not None, "a worker that has been ready has one"
        return self.status.capacity

    @property
    def load(self) -> Load:
        """Returns this gateway's part of it. Other gateways' is `status.others`."""
        pages = len(self.booked) + self.private_pages
        return Load(len(self.jobs), pages, self.stream_pages, self.backlog_tokens)

    @property
    def is_overbooked(self) -> bool:
        """Says whether this gateway holds room that another is entitled to, and has claimed."""
        others, capacity = self.status.others, self.capacity
        return bool(others.sequences and len(self.jobs) > 1) and (
            len(self.jobs) > self.allowance(capacity.sequences, others.sequences)
            or self.load.pages > self.allowance(capacity.pages, others.pages)
        )

    def has_adapter(self, adapter: Adapter) -> bool:
        """Says whether it is on the worker's device, or soon will be."""
        return adapter.digest in self.status.adapters or any(
            x.adapter == adapter for x in self.jobs
        )

    def add_backlog(self, tenant: str, tokens: int) -> None:
        self.backlog_tokens += tokens
        self.backlog_by_tenant[tenant] += tokens

    def max_length(self, page_size: int) -> int:
        return min(self.capacity.context_length, self.capacity.pages * page_size)

    def allowance(self, whole: int, booked_by_others: int) -> float:
        """Returns how much of `whole` this gateway may book: the rest, or at least an even share.

        Without that floor, a gateway that keeps a worker full would starve the others.
        """
        return max(whole - booked_by_others, whole / (self.status.busy_others + 1))


def pool_use(workers: Iterable[WorkerView]) -> float:
    """The share of their pools that is pinned."""
    pools = [each.status.pages for each in workers]
    return sum(each.pinned for each in pools) / (sum(each.total for each in pools) or 1)

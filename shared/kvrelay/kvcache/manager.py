"""The scheduler's only way to the cache. It knows pages, and no sequence."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.kvcache.radix import Lease, RadixCache
from kvrelay.kvcache.sparse import SparseCache
from kvrelay.kvcache.states import SLOTS_TO_ADMIT, StateCache
from kvrelay.kvcache.windows import WindowCache, WindowLease


class Allocation(NamedTuple):
    lease: Lease
    restored_pages: int  # of its cached pages, those that came back from host memory


class CacheManager:
    def __init__(self, cache: RadixCache, sparse: SparseCache | None = None) -> None:
        """`sparse` is the model's second cache group, if it has one."""
        self._cache, self.sparse = cache, sparse
        self.windows = sparse if isinstance(sparse, WindowCache) else None
        self.states = sparse if isinstance(sparse, StateCache) else None

    def match(self, hashes: list[bytes]) -> int:
        """Returns the pages in the longest prefix from which a sequence can resume."""
        cached = self._cache.match(hashes)
        return self.sparse.match(hashes, cached) if self.sparse else cached

    def allocate(self, wanted: list[bytes], pages: int, spare: int) -> Allocation | None:
        """Pins the cached prefix and fills up to `pages`, if that leaves `spare` available."""
        if self.states and self.states.num_available < SLOTS_TO_ADMIT:
            return None
        hashes, branch = wanted, 0
        if self.sparse:
            # Another prompt parts from this one where the tree's match ends, and so may more.
            branch = self._cache.reach(wanted)
            hashes = wanted[: self.sparse.match(wanted, branch)]
        lease = self._cache.acquire(hashes)
        if self.windows:
            lease.window = WindowLease(kept_ends=(branch, len(wanted)))
        if pages + spare > self.max_pages(lease):
            self._cache.release(lease)
            return None
        # The pages that growing evicts could otherwise take the slots that are about to be read.
        with self._cache.sparing(hashes[lease.num_published :]):
            self.grow(lease, pages)
        restored = self._cache.restore(lease, hashes)
        if self.windows and lease.window:
            self.windows.resume(lease.window, hashes)
        if self.states:
            lease.state = self.states.resume(wanted, len(hashes), branch)
        return Allocation(lease, restored)

    def max_pages(self, lease: Lease) -> int:
        """Returns how far a lease can grow without preempting another."""
        most = len(lease.pages) + self._cache.num_available
        longest = self.windows.longest(lease.window) if self.windows and lease.window else None
        return most if longest is None else min(most, longest)

    def grow(self, lease: Lease, pages: int) -> None:
        """Makes a lease hold at least `pages`, which may not be more than `max_pages`."""
        if pages > len(lease.pages):
            self._cache.grow(lease, pages - len(lease.pages))
        if self.windows and lease.window:
            self.windows.promise(lease.window, pages)

    def advance(self, lease: Lease, hashes: list[bytes]) -> None:
        """Shares a lease's leading pages, which have been written, under their hashes."""
        self._cache.publish(lease, hashes)

    def take_tail(self, lease: Lease, hashes: list[bytes], first: int, end: int) -> Sequence[int]:
        """Returns pages from `first` on, for another worker's tail of the prefix `hashes`."""
        if self.states and lease.state:
            return [self.states.plan_arrival(lease.state, hashes, end)]
        assert self.windows and lease.window
        self.windows.hold(lease.window, self.windows.tail_start(len(hashes)), end)
        return lease.window.pages[first:end]

    def free(self, lease: Lease, hashes: list[bytes]) -> None:
        """Ends a lease. The pages that it has shared stay cached."""
        self._cache.release(lease)
        if self.windows and lease.window:
            self.windows.release(lease.window)
        if self.states and lease.state:
            self.states.release(lease.state, hashes)

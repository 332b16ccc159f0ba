"""The scheduler's only way to the cache. It knows pages, and no sequence."""

from typing import NamedTuple

from kvrelay.kvcache.radix import Lease, RadixCache
from kvrelay.kvcache.windows import WindowCache, WindowLease


class Allocation(NamedTuple):
    lease: Lease
    restored_pages: int  # of its cached pages, those that came back from host memory


class CacheManager:
    def __init__(self, cache: RadixCache, windows: WindowCache | None = None) -> None:
        self._cache, self.windows = cache, windows

    def match(self, hashes: list[bytes]) -> int:
        """Returns the pages in the longest prefix from which a sequence can resume."""
        cached = self._cache.match(hashes)
        return self.windows.match(hashes, cached) if self.windows else cached

    def allocate(self, hashes: list[bytes], pages: int, spare: int) -> Allocation | None:
        """Pins the cached prefix and fills up to `pages`, if that leaves `spare` available."""
        window = None
        if self.windows:
            # Another prompt parts from this one where the tree's match ends, and so may more.
            branch = self._cache.reach(hashes)
            window = WindowLease(kept_ends=(branch, len(hashes)))
            hashes = hashes[: self.windows.match(hashes, branch)]
        lease = self._cache.acquire(hashes)
        lease.window = window
        if pages + spare > self.max_pages(lease):
            self._cache.release(lease)
            return None
        # The pages that growing evicts could otherwise take the slots that are about to be read.
        with self._cache.sparing(hashes[lease.num_published :]):
            self.grow(lease, pages)
        restored = self._cache.restore(lease, hashes)
        if self.windows and window:
            self.windows.resume(window, hashes)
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

    def free(self, lease: Lease) -> None:
        """Ends a lease. The pages that it has shared stay cached."""
        self._cache.release(lease)
        if self.windows and lease.window:
            self.windows.release(lease.window)

"""The scheduler's only way to the cache. It knows pages, and no sequence."""

from typing import NamedTuple

from kvrelay.kvcache.radix import Lease, RadixCache


class Allocation(NamedTuple):
    lease: Lease
    restored_pages: int  # of its cached pages, those that came back from host memory


class CacheManager:
    def __init__(self, cache: RadixCache) -> None:
        self._cache = cache

    def match(self, hashes: list[bytes]) -> int:
        """Returns the pages in the longest prefix from which a sequence can resume."""
        return self._cache.match(hashes)

    def allocate(self, hashes: list[bytes], pages: int, spare: int) -> Allocation | None:
        """Pins the cached prefix and fills up to `pages`, if that leaves `spare` available."""
        lease = self._cache.acquire(hashes)
        if pages + spare > self.max_pages(lease):
            self._cache.release(lease)
            return None
        # The pages that growing evicts could otherwise take the slots that are about to be read.
        with self._cache.sparing(hashes[lease.num_published :]):
            self.grow(lease, pages)
        return Allocation(lease, self._cache.restore(lease, hashes))

    def max_pages(self, lease: Lease) -> int:
        """Returns how far a lease can grow without preempting another."""
        return len(lease.pages) + self._cache.num_available

    def grow(self, lease: Lease, pages: int) -> None:
        """Makes a lease hold at least `pages`, which may not be more than `max_pages`."""
        if pages > len(lease.pages):
            self._cache.grow(lease, pages - len(lease.pages))

    def advance(self, lease: Lease, hashes: list[bytes]) -> None:
        """Shares a lease's leading pages, which have been written, under their hashes."""
        self._cache.publish(lease, hashes)

    def free(self, lease: Lease) -> None:
        """Ends a lease. The pages that it has shared stay cached."""
        self._cache.release(lease)

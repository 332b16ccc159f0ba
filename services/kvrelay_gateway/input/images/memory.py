"""A bound on the memory that images take while their requests wait and run.

The queue's limit counts requests, and a file of a few bytes becomes megabytes of tiles, which are
held to the end in case the request has to resume elsewhere.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from kvrelay.protocol.images import tiles_of, with_pixels
from kvrelay_gateway.budget import Budget
from kvrelay_gateway.limits import MAX_IMAGE_BYTES
from kvrelay_gateway.scheduling.job import Job


class ImageMemory:
    """It belongs to the event loop."""

    def __init__(self, limit: int = MAX_IMAGE_BYTES) -> None:
        self._budget = Budget(limit, f"requests in hand hold {limit} bytes of images")
        # By tenant and id, since a tenant's requests share recent pictures.
        self._holders: Counter[tuple[str, int]] = Counter()

    @property
    def held_bytes(self) -> int:
        return self._budget.held.total()

    def holding_tiles(self, jobs: Sequence[Job]) -> AbstractContextManager[None]:
        """Raises a 429 on entry if there is no room for them."""
        with_images = [job for job in jobs if job.images]
        return self._holding_tiles(with_images) if with_images else nullcontext()

    @contextmanager
    def _holding_tiles(self, jobs: Sequence[Job]) -> Iterator[None]:
        """At the end the jobs lose their pixels, which need not wait for the garbage collector."""
        by_prompt = {id(job.images): job.images for job in jobs}
        try:
            pixels = [tile.pixels for each in by_prompt.values() for tile in tiles_of(each)]
            with self._holding(jobs[0].tenant, pixels):
                yield
        finally:
            bare = {key: with_pixels(each, lambda _: b"") for key, each in by_prompt.items()}
            for job in jobs:
                job.images = bare[id(job.images)]

    @contextmanager
    def _holding(self, tenant: str, buffers: list[bytes]) -> Iterator[None]:
        sizes = {(tenant, id(each)): len(each) for each in buffers}
        if more := sum(size for key, size in sizes.items() if key not in self._holders):
            self._budget.check(tenant, more)
            self._budget.add(tenant, more)
        self._holders.update(sizes.keys())
        try:
            yield
        finally:
            for key, size in sizes.items():
                if (count := self._holders.pop(key)) > 1:
                    self._holders[key] = count - 1
                else:
                    self._budget.add(tenant, -size)

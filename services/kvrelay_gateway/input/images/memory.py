"""A bound on the memory that images take while their requests wait and run.

The queue's limit counts requests, and a file of a few bytes becomes megabytes of tiles, which are
held to the end in case the request has to resume elsewhere.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvrelay.protocol.images import tiles_of, with_pixels
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.scheduling.job import Job

MAX_HELD_BYTES = 2 * 2**30


class ImageMemory:
    """It belongs to the event loop."""

    def __init__(self, limit: int = MAX_HELD_BYTES) -> None:
        self.held_bytes = 0
        self._limit = limit
        self._holders: Counter[int] = Counter()  # by id, since requests share recent pictures

    @contextmanager
    def holding(self, *buffers: bytes) -> Iterator[None]:
        """Raises a 429 if there is no room for them."""
        sizes = {id(each): len(each) for each in buffers}
        more = sum(size for key, size in sizes.items() if key not in self._holders)
        if self.held_bytes + more > self._limit:
            problem = f"requests in hand hold {self.held_bytes // 2**20} MiB of images"
            raise ApiError(429, f"the queue is full: {problem}", code="queue_full")
        self.held_bytes += more
        self._holders.update(sizes.keys())
        try:
            yield
        finally:
            for key, size in sizes.items():
                if (count := self._holders.pop(key)) > 1:
                    self._holders[key] = count - 1
                else:
                    self.held_bytes -= size

    @contextmanager
    def holding_tiles(self, jobs: Sequence[Job]) -> Iterator[None]:
        """At the end the jobs lose their pixels, which need not wait for the garbage collector."""
        by_prompt = {id(job.images): job.images for job in jobs if job.images}
        try:
            with self.holding(*(x.pixels for each in by_prompt.values() for x in tiles_of(each))):
                yield
        finally:
            bare = {key: with_pixels(each, lambda _: b"") for key, each in by_prompt.items()}
            for job in jobs:
                job.images = bare.get(id(job.images), ())

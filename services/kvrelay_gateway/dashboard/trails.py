"""The chains of page hashes that the latest jobs went along.

Workers report which hashes they hold, and not which follows which. Only jobs tell that.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from kvrelay_gateway.scheduling.job import Job

MAX_TRAILS = 512
MAX_PAGES = 2**18  # of all the trails together; a name takes about 70 bytes


class Trail(NamedTuple):
    names: list[bytes]
    requests: int
    is_running: bool


class Trails:
    """Each cache scope has its own, so that no API key's traffic can push out another's."""

    def __init__(self) -> None:
        self._ended: OrderedDict[bytes, Trail] = OrderedDict()  # by last name, oldest first
        self._num_pages = 0
        self._running: dict[Job, None] = {}  # in order of arrival

    @contextmanager
    def following(self, jobs: list[Job]) -> Iterator[None]:
        self._running |= dict.fromkeys(jobs)
        try:
            yield
        finally:
            for job in jobs[-MAX_TRAILS:]:
                self._keep(_names(job))
            for job in jobs:
                del self._running[job]

    def latest(self) -> list[Trail]:
        """Returns the oldest first. A long queue gives only the jobs that came first."""
        running = islice(self._running, MAX_TRAILS)
        return [*self._ended.values(), *(Trail(_names(job), 1, True) for job in running)]

    def _keep(self, names: list[bytes]) -> None:
        if not names:
            return
        same = self._ended.pop(names[-1], None)
        self._ended[names[-1]] = Trail(names, same.requests + 1 if same else 1, False)
        self._num_pages += 0 if same else len(names)
        while len(self._ended) > MAX_TRAILS or self._num_pages > MAX_PAGES:
            self._num_pages -= len(self._ended.popitem(last=False)[1].names)


def _names(job: Job) -> list[bytes]:
    """A reply fills pages too, and the next turn of a chat will go along them."""
    return job.names + more if (more := job.output_names()) else job.names

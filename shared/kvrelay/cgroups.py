"""The cores and memory that a container allows, under either version of cgroups."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def quota_threads() -> int | None:
    """Returns None unless a quota allows fewer than the cores that this process may run on.

    torch starts a thread for every core, and those past the quota only get the rest throttled.
    """
    limits = _limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max")
    threads = math.ceil(min((quota / period for quota, period in limits), default=2**31))
    return threads if threads < len(os.sched_getaffinity(0)) else None


def memory_limit() -> int | None:
    limits = _limits("memory", ["memory.limit_in_bytes"], "memory.max")
    return min((limit for (limit,) in limits), default=None)


def _limits(controller: str, v1_files: list[str], v2_file: str) -> Iterator[list[int]]:
    """Yields the numbers in those files, for this process's cgroup and for each one above it."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            names = v1_files if controllers else [v2_file]
            files = [CGROUPS / controllers / folder / name for name in names]
            if all(file.exists() for file in files):
                words = " ".join(file.read_text() for file in files).split()
                if words[0].isdigit():  # no limit is "max" or -1
                    yield list(map(int, words))

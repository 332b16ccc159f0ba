"""How many threads a container's CPU quota can keep busy."""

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
    threads = math.ceil(min(_quotas(), default=2**31))
    return threads if threads < len(os.sched_getaffinity(0)) else None


def _quotas() -> Iterator[float]:
    """Yields the quota, in cores, of this process's cgroup and of each one above it."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # v1, v2
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            files = [CGROUPS / controllers / folder / name for name in names]
            if all(file.exists() for file in files):
                quota, period = " ".join(file.read_text() for file in files).split()
                if quota.isdigit():  # no limit is "max" or -1
                    yield int(quota) / int(period)

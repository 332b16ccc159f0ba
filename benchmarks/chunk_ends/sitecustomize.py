"""Makes a server take snapshots only where chunks end, for `benchmarks.snapshots` to compare with.

Those are the ends of whole steps, of a prompt's last full page, and of a reply's latest.
"""

from collections.abc import Sequence
from typing import Any

from kvrelay.engine import scheduler
from kvrelay.engine.kv_receiver import KvReceiver
from kvrelay.kvcache.states import StateCache, StateLease
from kvrelay.worker.memory import CPU_LIMITS


class Fixed(set[int]):
    """It ignores all that is learnt of branches."""

    def add(self, _: object) -> None:
        pass

    def __ior__(self, _: Any) -> Any:  # type: ignore[misc]
        return self


def resume(cache: StateCache, names: Sequence[bytes], end: int, branch: int) -> StateLease:
    lease, step = usual_resume(cache, names, end, branch), CPU_LIMITS.tokens // cache.page_size
    lease.kept_ends, lease.guessed_ends = Fixed([*range(end, len(names), step), len(names)]), set()
    return lease


usual_resume = StateCache.resume
setattr(StateCache, "resume", resume)  # noqa: B010
setattr(KvReceiver, "_first_stop", lambda *_: None)  # noqa: B010
setattr(scheduler, "_arrange_snapshot", lambda *_: True)  # noqa: B010

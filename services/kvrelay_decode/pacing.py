"""Leaves a shared GPU to prefill, but for the steps that streams need.

The driver splits a card about evenly between two busy processes, however small decode's steps are.
A step costs nearly the same for any batch, so fewer steps give prefill the difference. With one
prompt at prefill, decode keeps its inter-token latency short. With a backlog of several, prefill
limits the throughput, so decode steps less often.
"""

import math

from kvrelay.config.worker import WorkerSpec
from kvrelay.engine.scheduler import Chunk
from kvrelay_decode.generation import Generation

SHARED_GPU_GAP_MS = 44.0
BACKLOG_GAP_MS = 65.0


def token_gap_seconds(spec: WorkerSpec, device_type: str) -> float:
    if spec.decode.token_gap_ms is not None:
        return spec.decode.token_gap_ms / 1000
    return SHARED_GPU_GAP_MS / 1000 if device_type == "cuda" and spec.gpu_share.with_prefill else 0


class Pacer:
    def __init__(self, gap_seconds: float, backlog_gap_seconds: float | None = None) -> None:
        """Without `backlog_gap_seconds`, a backlog changes nothing."""
        self._gap, self._backlog_gap = gap_seconds, backlog_gap_seconds
        self._last_step = -math.inf

    def hold(
        self,
        chunks: list[Chunk[Generation]],
        now: float,
        is_prefill_busy: bool,
        has_backlog: bool = False,
    ) -> float:
        """Returns how many seconds the planned step should wait."""
        if has_backlog and self._backlog_gap is not None:
            # First tokens wait too, or each prompt that prefill finishes would cost an extra step.
            gap = self._backlog_gap
        elif is_prefill_busy and all(chunk.sequence.is_streaming for chunk in chunks):
            gap = self._gap
        else:
            gap = 0
        if gap and (wait := self._last_step + gap - now) > 0:
            return wait
        self._last_step = now
        return 0


def make_pacer(spec: WorkerSpec, device_type: str) -> Pacer:
    """The default gap follows the load, and one that --token-gap-ms gives is fixed."""
    gap = token_gap_seconds(spec, device_type)
    follows_load = gap > 0 and spec.decode.token_gap_ms is None
    return Pacer(gap, BACKLOG_GAP_MS / 1000 if follows_load else None)

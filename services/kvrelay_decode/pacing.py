"""Leaves a shared GPU to prefill, but for the steps that streams need.

The driver splits a card about evenly between two busy processes, however small decode's steps are.
A step costs nearly the same for any batch, so fewer steps give prefill the difference.
"""

import math

from kvrelay.engine.scheduler import Chunk
from kvrelay.engine.spec import WorkerSpec
from kvrelay_decode.generation import Generation

SHARED_GPU_GAP_MS = 40.0


def token_gap_seconds(spec: WorkerSpec, device_type: str) -> float:
    if spec.decode.token_gap_ms is not None:
        return spec.decode.token_gap_ms / 1000
    return SHARED_GPU_GAP_MS / 1000 if device_type == "cuda" and spec.gpu_share.with_prefill else 0


class Pacer:
    def __init__(self, gap_seconds: float) -> None:
        self._gap = gap_seconds
        self._last_step = -math.inf

    def hold(self, chunks: list[Chunk[Generation]], now: float, is_prefill_busy: bool) -> float:
        """How long the planned step should wait. A first token never does."""
        wait = self._last_step + self._gap - now
        if wait > 0 and is_prefill_busy and all(chunk.sequence.is_streaming for chunk in chunks):
            return wait
        self._last_step = now
        return 0

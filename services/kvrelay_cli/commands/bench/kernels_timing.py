"""Times a call on a device, and finds what the device can do at best."""

import statistics
import time
from collections.abc import Callable

import torch
from msgspec import Struct
from torch import Tensor

from kvrelay.engine.graphs import cuda_capture

Call = Callable[[], Tensor]

CPU_SECONDS = 0.1
MIN_CPU_CALLS = 3


def microseconds(call: Call, device: torch.device) -> float:
    """Returns the median. On a GPU the call replays as a graph, and finds L2 cold."""
    if device.type == "cuda":
        from triton.testing import do_bench  # Triton exists only on Linux

        return 1e3 * float(do_bench(cuda_capture()(call), return_mode="median"))
    call()
    seconds: list[float] = []
    deadline = time.perf_counter() + CPU_SECONDS
    while (start := time.perf_counter()) < deadline or len(seconds) < MIN_CPU_CALLS:
        call()
        seconds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(seconds)


class Ceilings(Struct, frozen=True):
    """Measured, since no card reaches the rates on its datasheet."""

    bytes_per_second: float
    flops_per_second: float

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype) -> "Ceilings":
        elements, side = (2**28, 8192) if device.type == "cuda" else (2**24, 512)
        source, target = torch.rand(2, elements, device=device)
        copy = microseconds(lambda: target.copy_(source), device)
        left, right = torch.randn(2, side, side, device=device, dtype=dtype)
        product = microseconds(lambda: left @ right.T, device)
        return cls(2e6 * source.nbytes / copy, 2e6 * side**3 / product)

    def least_microseconds(self, flops: int, num_bytes: int) -> float:
        return 1e6 * max(flops / self.flops_per_second, num_bytes / self.bytes_per_second)

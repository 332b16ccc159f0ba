"""A weight matrix, laid out for the device that multiplies by it.

On CPU, torch's plain product takes two or three times as long for a few rows as for one. These
layouts take about the same for both, which is what makes forced runs, drafts and batches cheap.
"""

import os
import platform
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TYPICAL_ROWS = 8  # a hint for oneDNN's layout; any number of rows works
FLOAT32_ROUNDING = 2.0**-24

# FBGEMM packs only about 30 million weights a second on a core.
_PACKING_THREADS = min(os.cpu_count() or 1, 16)
_packers = ThreadPoolExecutor(_PACKING_THREADS, thread_name_prefix="pack")
_packing_room = threading.Semaphore(2 * _PACKING_THREADS)  # those that wait are still float32


class HalfMatrix:
    """Float32 products with weights that are held as float16, by FBGEMM.

    A step on CPU takes as long as reading the weights, so half the bytes is twice the speed.
    """

    def __init__(self, weight: Tensor) -> None:
        self.nbytes = weight.numel() * 2
        _packing_room.acquire()
        self._packing = _packers.submit(torch.ops.quantized.linear_prepack_fp16, weight, None)
        self._packing.add_done_callback(lambda _: _packing_room.release())
        # Not the op's wrappers, which search its arguments for longer than a small product takes.
        self._product = torch.ops.quantized.linear_dynamic_fp16.default._op

    @cached_property
    def _packed(self) -> Any:
        return self._packing.result()

    def to_dense(self) -> Tensor:
        weight: Tensor = torch.ops.quantized.linear_unpack_fp16(self._packed)[0]
        return weight

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        with torch._C.DisableTorchFunction():
            product: Tensor = self._product(x, self._packed)
        return product if bias is None else product.add_(bias)


Packed = Tensor | HalfMatrix


def pack(weight: Tensor) -> Packed:
    if not (weight.is_cpu and weight.dtype == torch.float32 and platform.machine() == "x86_64"):
        return weight
    if torch.backends.quantized.engine in ("x86", "fbgemm") and fits_float16(weight):
        return HalfMatrix(weight)
    if torch.backends.mkldnn.is_available():  # these are the ops that torch's own compiler emits
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
    return weight


def fits_float16(weight: Tensor) -> bool:
    """Whether float16 loses less of it than float32's own rounding would, as of a 16-bit file."""
    return bool(torch.dist(weight.half(), weight) <= FLOAT32_ROUNDING * weight.norm())


def multiply(x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
    if isinstance(packed, HalfMatrix):
        return packed.multiply(x, bias)
    if not packed.is_mkldnn:
        return F.linear(x, packed, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    return product

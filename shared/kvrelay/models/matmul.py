"""Released names that kvrelay no longer uses. Products belong to `kvrelay_kernels.Kernels`."""

import torch
import torch.nn.functional as F
from torch import Tensor

TYPICAL_ROWS = 8
FLOAT32_ROUNDING = 2.0**-24


class HalfMatrix:
    """Float32 products with weights that are held as float16."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight.half()
        self.nbytes = self._weight.nbytes

    def to_dense(self) -> Tensor:
        return self._weight.float()

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.to_dense(), bias)


Packed = Tensor | HalfMatrix


def pack(weight: Tensor) -> Packed:
    is_halved = weight.is_cpu and weight.dtype == torch.float32 and fits_float16(weight)
    return HalfMatrix(weight) if is_halved else weight


def fits_float16(weight: Tensor) -> bool:
    """Whether float16 loses less of it than float32's own rounding would, as of a 16-bit file."""
    return bool(torch.dist(weight.half(), weight) <= FLOAT32_ROUNDING * weight.norm())


def multiply(x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
    return packed.multiply(x, bias) if isinstance(packed, HalfMatrix) else F.linear(x, packed, bias)

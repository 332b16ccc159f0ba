"""How a worker holds its weights."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvrelay.options import Quantization


@dataclass(frozen=True)
class Storage:
    quantization: Quantization | None = None  # applied to a plain checkpoint as it loads
    packed_scales: bool = False
    # Every tensor that the model holds for good passes through this once, in its final layout and
    # in a fixed order. The result stands in for it, and may be memory that other workers share.
    keep: Callable[[Tensor], Tensor] = lambda tensor: tensor


PLAIN = Storage()

"""The dense feed-forward block: SwiGLU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvrelay.layers.linear import Linear
from kvrelay.weights.shard import Projection

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader


class Mlp:
    """A rank has part of the width, so the whole output is the sum of every rank's."""

    def __init__(self, loader: Loader, prefix: str, *, bias: bool = False) -> None:
        hidden, width = loader.config.hidden_size, loader.config.intermediate_size
        part = loader.mlp_part(width)
        gate = Projection.column_parallel(f"{prefix}.gate_proj", width, hidden, part)
        up = Projection.column_parallel(f"{prefix}.up_proj", width, hidden, part)
        down = Projection.row_parallel(f"{prefix}.down_proj", hidden, width, part)
        self.gate_up, self.down = Linear(loader, [gate, up], bias), Linear(loader, [down], bias)
        self._kernels = loader.kernels

    def __call__(self, x: Tensor, slots: Tensor | None = None) -> Tensor:
        """`x` and the result are `[tokens, hidden]`. Only experts have a use for `slots`."""
        return self.down(self._kernels.silu_and_multiply(self.gate_up(x)))

"""The dense feed-forward block, by default SwiGLU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvrelay.layers.linear import Linear
from kvrelay.weights.shard import Projection

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader
    from kvrelay_kernels.options import Activation


class Mlp:
    """A rank has part of the width, so the whole output is the sum of every rank's."""

    def __init__(
        self,
        loader: Loader,
        prefix: str,
        *,
        bias: bool = False,
        width: int | None = None,
        activation: Activation | None = None,
    ) -> None:
        from kvrelay_kernels.options import SILU

        hidden, width = loader.config.hidden_size, width or loader.config.intermediate_size
        part = loader.mlp_part(width)
        gate = Projection.column_parallel(f"{prefix}.gate_proj", width, hidden, part)
        up = Projection.column_parallel(f"{prefix}.up_proj", width, hidden, part)
        down = Projection.row_parallel(f"{prefix}.down_proj", hidden, width, part)
        self.gate_up = Linear(loader, self.stored_as(prefix, [gate, up]), bias)
        self.down = Linear(loader, [down], bias)
        self._kernels, self._activation = loader.kernels, activation or SILU

    def stored_as(self, prefix: str, usual: list[Projection]) -> list[Projection]:
        """Says where the checkpoint has the gate's and the up projection's weights."""
        return usual

    def __call__(self, x: Tensor, slots: Tensor | None = None) -> Tensor:
        """`x` and the result are `[tokens, hidden]`. Only experts have a use for `slots`."""
        return self.down(self._kernels.activate(self.gate_up(x), self._activation))

"""Dense projections, plain or quantized."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader
    from kvrelay.weights.shard import Projection


class Linear:
    """Several projections of one input run as one matrix, and their outputs stand side by side."""

    def __init__(self, loader: Loader, projections: list[Projection], bias: bool = False) -> None:
        self.matrix, self._input_order = loader.dense(projections)
        self.bias = loader.bias(projections) if bias else None
        self._kernels, self._adapters = loader.kernels, loader.adapters
        self._lora = loader.adapters and loader.adapters.add_matrix(projections)

    def __call__(self, x: Tensor) -> Tensor:
        """Takes `[tokens, inputs]` to `[tokens, outputs]`."""
        out = self._multiply(x)
        if self._lora and self._adapters and (tiles := self._adapters.tiles) is not None:
            self._kernels.add_lora(x, out, self._lora, tiles)
        return out

    def _multiply(self, x: Tensor) -> Tensor:
        if self.matrix.format == "plain":
            return self._kernels.linear(x, self.matrix, self.bias)
        if self._input_order is not None:
            x = x.index_select(1, self._input_order)
        product = self._kernels.quantized_matmul(x, self.matrix)
        return product if self.bias is None else product.add_(self.bias)

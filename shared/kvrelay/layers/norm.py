"""RMSNorm, fused with the addition to the residual stream that comes before it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader


class RmsNorm:
    def __init__(
        self,
        loader: Loader,
        prefix: str,
        size: int | None = None,
        *,
        eps: float | None = None,
        offset: float = 0.0,
        name: str = "weight",
    ) -> None:
        """The size and epsilon are the model's, unless given. `offset` is added to the weights."""
        weight = loader.vector(f"{prefix}.{name}", size or loader.config.hidden_size)
        self.weight = weight + offset if offset else weight
        self._kernels, self._eps = loader.kernels, eps or loader.config.norm_eps

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the norm of `x + residual`, and that sum. All are `[tokens, hidden]`."""
        return self._kernels.add_rms_norm(x, residual, self.weight, self._eps)

"""The usual decoder layer: attention and then a feed-forward block, each after a norm."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvrelay.layers.norm import RmsNorm

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.layers.attention import Attention
    from kvrelay.layers.gated_delta import GatedDeltaNet
    from kvrelay.layers.latent_attention import LatentAttention
    from kvrelay.layers.mlp import Mlp
    from kvrelay.layers.moe import Moe
    from kvrelay.weights.loader import Loader
    from kvrelay_kernels.batch import RaggedBatch


class DecoderLayer:
    def __init__(
        self,
        loader: Loader,
        prefix: str,
        attention: Attention | LatentAttention | GatedDeltaNet,
        mlp: Mlp | Moe,
        norm_offset: float = 0.0,
    ) -> None:
        self.attention_norm = RmsNorm(loader, f"{prefix}.input_layernorm", offset=norm_offset)
        self.mlp_norm = RmsNorm(loader, f"{prefix}.post_attention_layernorm", offset=norm_offset)
        self.attention, self.mlp = attention, mlp
        self._all_reduce = loader.shard.all_reduce

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: RaggedBatch, kv: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Takes and returns a block's output and the residual stream, each `[tokens, hidden]`.

        The next norm adds them, which saves a pass over both.
        """
        x, residual = self.attention_norm(x, residual)
        x, residual = self.mlp_norm(self._all_reduce(self.attention(x, batch, kv)), residual)
        return self._all_reduce(self.mlp(x, batch.slots)), residual

    def store_kv(self, x: Tensor, residual: Tensor | None, batch: RaggedBatch, kv: Tensor) -> None:
        """Does only as much as it takes to store the layer's keys and values."""
        self.attention.project(self.attention_norm(x, residual)[0], batch, kv)

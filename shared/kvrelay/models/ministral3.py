"""Ministral 3 and Devstral 2, whose queries grow with each multiple of the original context."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.mlp import Mlp
from kvrelay.models.base import CausalLM

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader
    from kvrelay_kernels.batch import RaggedBatch


class QueryGrowth(Struct):
    llama_4_scaling_beta: float
    original_max_position_embeddings: int


class Ministral3Settings(Struct):
    rope_parameters: QueryGrowth


class GrowingAttention(Attention):
    gains: Tensor  # `[positions, 1, 1]`

    def project(self, x: Tensor, batch: RaggedBatch, kv: Tensor) -> Tensor:
        return super().project(x, batch, kv).mul_(self.gains.index_select(0, batch.positions))


class Ministral3ForCausalLM(CausalLM[Ministral3Settings]):
    Settings = Ministral3Settings

    @classmethod
    def describe_windows(cls, hf: Any) -> list[int | None]:
        return [hf.sliding_window] * int(hf.num_hidden_layers)

    @cached_property
    def _gains(self) -> Tensor:
        import torch

        growth, positions = self.settings.rope_parameters, torch.arange(self.config.context_length)
        multiples = positions // growth.original_max_position_embeddings
        gains = 1 + growth.llama_4_scaling_beta * multiples.float().log1p()
        return gains[:, None, None].to(self.device, self.dtype)

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        window = self.config.window(index)
        attention = GrowingAttention(loader, f"{prefix}.self_attn", self.cos_sin, window=window)
        attention.gains = self._gains
        return DecoderLayer(loader, prefix, attention, Mlp(loader, f"{prefix}.mlp"))

"""Phi-3 and Phi-4, whose checkpoints hold the projections of one input in one tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.mlp import Mlp
from kvrelay.models.base import CausalLM
from kvrelay.weights.shard import Projection

if TYPE_CHECKING:
    from kvrelay.weights.loader import Loader


class Phi3Settings(Struct):
    pass


class FusedAttention(Attention):
    def stored_as(self, prefix: str, usual: list[Projection]) -> list[Projection]:
        return Projection.fused(f"{prefix}.qkv_proj.weight", usual)


class FusedMlp(Mlp):
    def stored_as(self, prefix: str, usual: list[Projection]) -> list[Projection]:
        return Projection.fused(f"{prefix}.gate_up_proj.weight", usual)


class Phi3ForCausalLM(CausalLM[Phi3Settings]):
    Settings = Phi3Settings
    rotates_in_part = True

    @classmethod
    def describe_windows(cls, hf: Any) -> list[int | None]:
        return [hf.sliding_window] * int(hf.num_hidden_layers)

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        window = self.config.window(index)
        attention = FusedAttention(loader, f"{prefix}.self_attn", self.cos_sin, window=window)
        return DecoderLayer(loader, prefix, attention, FusedMlp(loader, f"{prefix}.mlp"))

"""Qwen2 and Qwen2.5: queries, keys and values have biases, and some layers may slide."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.mlp import Mlp
from kvrelay.models.base import CausalLM

if TYPE_CHECKING:
    from kvrelay.weights.loader import Loader


class Qwen2Settings(Struct):
    layer_types: list[str]
    sliding_window: int | None


class Qwen2ForCausalLM(CausalLM[Qwen2Settings]):
    Settings = Qwen2Settings

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        is_sliding = self.settings.layer_types[index] == "sliding_attention"
        attention = Attention(
            loader,
            f"{prefix}.self_attn",
            self.cos_sin,
            window=self.settings.sliding_window if is_sliding else None,
            qkv_bias=True,
        )
        return DecoderLayer(loader, prefix, attention, Mlp(loader, f"{prefix}.mlp"))

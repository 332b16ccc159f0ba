"""Mistral, whose layers slide if it has a window, unless `layer_types` says that some do not."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.mlp import Mlp
from kvrelay.models.base import CausalLM

if TYPE_CHECKING:
    from kvrelay.weights.loader import Loader


class MistralSettings(Struct):
    sliding_window: int | None
    layer_types: list[str] | None = None


class MistralForCausalLM(CausalLM[MistralSettings]):
    Settings = MistralSettings

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        types = self.settings.layer_types
        is_sliding = not types or types[index] == "sliding_attention"
        window = self.settings.sliding_window if is_sliding else None
        attention = Attention(loader, f"{prefix}.self_attn", self.cos_sin, window=window)
        return DecoderLayer(loader, prefix, attention, Mlp(loader, f"{prefix}.mlp"))

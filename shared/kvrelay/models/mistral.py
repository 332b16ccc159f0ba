"""Mistral, whose layers slide if it has a window, unless `layer_types` says that some do not."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.mlp import Mlp
from kvrelay.models.base import CausalLM
from kvrelay.models.describing import windows_by_type

if TYPE_CHECKING:
    from kvrelay.weights.loader import Loader


class MistralSettings(Struct):
    pass


class MistralForCausalLM(CausalLM[MistralSettings]):
    Settings = MistralSettings

    @classmethod
    def describe_windows(cls, hf: Any) -> list[int | None]:
        return (
            windows_by_type(hf)
            if getattr(hf, "layer_types", None)
            else [hf.sliding_window] * int(hf.num_hidden_layers)
        )

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        window = self.config.window(index)
        attention = Attention(loader, f"{prefix}.self_attn", self.cos_sin, window=window)
        return DecoderLayer(loader, prefix, attention, Mlp(loader, f"{prefix}.mlp"))

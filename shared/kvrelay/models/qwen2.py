"""Qwen2 and Qwen2.5: queries, keys and values have biases, and some layers may slide."""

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


class Qwen2Settings(Struct):
    pass


class Qwen2ForCausalLM(CausalLM[Qwen2Settings]):
    Settings = Qwen2Settings

    @classmethod
    def describe_windows(cls, hf: Any) -> list[int | None]:
        return windows_by_type(hf)

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        attention = Attention(
            loader,
            f"{prefix}.self_attn",
            self.cos_sin,
            window=self.config.window(index),
            qkv_bias=True,
        )
        return DecoderLayer(loader, prefix, attention, Mlp(loader, f"{prefix}.mlp"))

"""Qwen3: each head's queries and keys are normed, and some layers may slide."""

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


class Qwen3Settings(Struct):
    attention_bias: bool


class Qwen3ForCausalLM(CausalLM[Qwen3Settings]):
    Settings = Qwen3Settings

    @classmethod
    def describe_windows(cls, hf: Any) -> list[int | None]:
        return windows_by_type(hf)

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        attention = Attention(
            loader,
            f"{prefix}.self_attn",
            self.cos_sin,
            window=self.config.window(index),
            qkv_bias=self.settings.attention_bias,
            output_bias=self.settings.attention_bias,
            qk_norm=True,
        )
        return DecoderLayer(loader, prefix, attention, Mlp(loader, f"{prefix}.mlp"))


class Qwen3VLTextModel(Qwen3ForCausalLM):
    """For text, the three axes of its positions are equal, and so its angles are the usual ones."""

    @classmethod
    def describe_windows(cls, hf: Any) -> list[int | None]:
        return [None] * int(hf.num_hidden_layers)

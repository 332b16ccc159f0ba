"""Llama, and the models that share its architecture, such as SmolLM2."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.mlp import Mlp
from kvrelay.models.base import CausalLM

if TYPE_CHECKING:
    from kvrelay.weights.loader import Loader


class LlamaSettings(Struct):
    attention_bias: bool
    mlp_bias: bool


class LlamaForCausalLM(CausalLM[LlamaSettings]):
    Settings = LlamaSettings

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        bias = self.settings.attention_bias
        attention = Attention(
            loader, f"{prefix}.self_attn", self.cos_sin, qkv_bias=bias, output_bias=bias
        )
        mlp = Mlp(loader, f"{prefix}.mlp", bias=self.settings.mlp_bias)
        return DecoderLayer(loader, prefix, attention, mlp)

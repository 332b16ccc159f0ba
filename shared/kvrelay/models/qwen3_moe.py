"""Qwen3's mixtures of experts, which may have dense layers between."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from kvrelay.config.model import MoeConfig
from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.mlp import Mlp
from kvrelay.layers.moe import Moe
from kvrelay.models.base import CausalLM

if TYPE_CHECKING:
    from kvrelay.weights.loader import Loader


class Qwen3MoeSettings(Struct):
    attention_bias: bool


class Qwen3MoeForCausalLM(CausalLM[Qwen3MoeSettings]):
    Settings = Qwen3MoeSettings

    @classmethod
    def describe_windows(cls, hf: Any) -> list[int | None]:
        return [hf.sliding_window] * int(hf.num_hidden_layers)

    @classmethod
    def describe_moe(cls, hf: Any) -> MoeConfig | None:
        if not hf.num_experts:
            return None
        step = hf.decoder_sparse_step
        sparse = range(hf.num_hidden_layers)[step - 1 :: max(1, step)]
        return MoeConfig(
            experts=hf.num_experts,
            top_k=hf.num_experts_per_tok,
            width=hf.moe_intermediate_size,
            normalize=hf.norm_topk_prob,
            layers=tuple(layer for layer in sparse if layer not in hf.mlp_only_layers),
        )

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
        if (moe := self.config.moe) and index in moe.layers:
            return DecoderLayer(loader, prefix, attention, Moe(loader, prefix, moe))
        return DecoderLayer(loader, prefix, attention, Mlp(loader, f"{prefix}.mlp"))

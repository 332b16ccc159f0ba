"""DeepSeek V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and sigmoid experts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from kvrelay.config.model import ModelInfo, MoeConfig
from kvrelay.kvcache.groups import CacheGroup
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.latent_attention import LatentAttention, LatentSettings
from kvrelay.layers.mlp import Mlp
from kvrelay.layers.rotary import yarn_gain
from kvrelay.layers.sigmoid_moe import SigmoidMoe, describe_sigmoid_moe
from kvrelay.models.base import CausalLM

if TYPE_CHECKING:
    from kvrelay.weights.loader import Loader


class DeepseekV3ForCausalLM(CausalLM[LatentSettings]):
    Settings = LatentSettings

    @classmethod
    def describe(cls, hf: Any) -> ModelInfo:
        """To the cache and the kernels, the latent and its rotated part are one KV head."""
        info, sizes = (
            super().describe(hf),
            msgspec.convert(hf, LatentSettings, from_attributes=True),
        )
        width, layers = sizes.qk_rope_head_dim + sizes.kv_lora_rank, info.num_layers
        return replace(
            info,
            num_kv_heads=1,
            head_dim=width,
            rope=replace(info.rope, partial_rotary_factor=sizes.qk_rope_head_dim / width),
            groups=(CacheGroup(tuple(range(layers)), 1, width, halves=1),),
            other_parameters=layers * sizes.count_parameters(info.hidden_size, info.num_heads),
        )

    @classmethod
    def describe_moe(cls, hf: Any) -> MoeConfig:
        return describe_sigmoid_moe(hf, range(hf.first_k_dense_replace, hf.num_hidden_layers))

    @classmethod
    def describe_mtp(cls, hf: Any) -> bool:
        return bool(getattr(hf, "num_nextn_predict_layers", 1))

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        rope = self.config.rope
        scale = yarn_gain(rope.factor, rope.mscale_all_dim) ** 2 / self.settings.query_dim**0.5
        attention = LatentAttention(
            loader, f"{prefix}.self_attn", self.cos_sin, self.settings, scale
        )
        if (moe := self.config.moe) and index in moe.layers:
            return DecoderLayer(loader, prefix, attention, SigmoidMoe(loader, prefix, moe))
        return DecoderLayer(loader, prefix, attention, Mlp(loader, f"{prefix}.mlp"))


class Glm4MoeLiteForCausalLM(DeepseekV3ForCausalLM):
    @classmethod
    def describe_moe(cls, hf: Any) -> MoeConfig:
        sparse = [at for at, kind in enumerate(hf.mlp_layer_types) if kind == "sparse"]
        return describe_sigmoid_moe(hf, sparse)

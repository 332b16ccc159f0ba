"""GLM-4.5 to 4.7: heads that are partly rotated, and sigmoid experts after some dense layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from kvrelay.config.model import MoeConfig
from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.mlp import Mlp
from kvrelay.layers.sigmoid_moe import SigmoidMoe, describe_sigmoid_moe
from kvrelay.models.base import CausalLM

if TYPE_CHECKING:
    from kvrelay.weights.loader import Loader


class Glm4MoeSettings(Struct):
    attention_bias: bool
    use_qk_norm: bool


class Glm4MoeForCausalLM(CausalLM[Glm4MoeSettings]):
    Settings = Glm4MoeSettings
    rotates_in_part = True

    @classmethod
    def describe_moe(cls, hf: Any) -> MoeConfig:
        return describe_sigmoid_moe(hf, range(hf.first_k_dense_replace, hf.num_hidden_layers))

    @classmethod
    def describe_mtp(cls, hf: Any) -> bool:
        return bool(getattr(hf, "num_nextn_predict_layers", 1))

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        attention = Attention(
            loader,
            f"{prefix}.self_attn",
            self.cos_sin,
            qkv_bias=self.settings.attention_bias,
            qk_norm=self.settings.use_qk_norm,
        )
        if (moe := self.config.moe) and index in moe.layers:
            return DecoderLayer(loader, prefix, attention, SigmoidMoe(loader, prefix, moe))
        return DecoderLayer(loader, prefix, attention, Mlp(loader, f"{prefix}.mlp"))

"""SmolLM3: Llama, but some layers rotate nothing, and some may slide."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.mlp import Mlp
from kvrelay.layers.rotary import no_rotation
from kvrelay.models.base import CausalLM
from kvrelay.models.describing import windows_by_type

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader


class SmolLM3Settings(Struct):
    attention_bias: bool
    mlp_bias: bool
    no_rope_layers: list[int]  # despite its name, 1 is a layer that does rotate


class SmolLM3ForCausalLM(CausalLM[SmolLM3Settings]):
    Settings = SmolLM3Settings

    @classmethod
    def describe_windows(cls, hf: Any) -> list[int | None]:
        return windows_by_type(hf)

    @cached_property
    def _unrotated(self) -> Tensor:
        return no_rotation(self.config.context_length, self.cos_sin)

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        attention = Attention(
            loader,
            f"{prefix}.self_attn",
            self.cos_sin if self.settings.no_rope_layers[index] else self._unrotated,
            window=self.config.window(index),
            qkv_bias=self.settings.attention_bias,
            output_bias=self.settings.attention_bias,
        )
        mlp = Mlp(loader, f"{prefix}.mlp", bias=self.settings.mlp_bias)
        return DecoderLayer(loader, prefix, attention, mlp)

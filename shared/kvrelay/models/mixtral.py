"""Mixtral, which has experts in every layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from kvrelay.config.model import MoeConfig
from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.moe import NUMBERED, USUAL_NAMES, ExpertNames, Moe
from kvrelay.models.base import CausalLM

if TYPE_CHECKING:
    from kvrelay.weights.loader import Loader


NAMINGS = ExpertNames("block_sparse_moe", "gate.weight", *NUMBERED), *USUAL_NAMES


class MixtralSettings(Struct):
    pass


class MixtralForCausalLM(CausalLM[MixtralSettings]):
    Settings = MixtralSettings

    @classmethod
    def describe_windows(cls, hf: Any) -> list[int | None]:
        return [hf.sliding_window] * int(hf.num_hidden_layers)

    @classmethod
    def describe_moe(cls, hf: Any) -> MoeConfig:
        return MoeConfig(
            experts=hf.num_local_experts,
            top_k=hf.num_experts_per_tok,
            width=hf.intermediate_size,
            normalize=True,
            layers=tuple(range(hf.num_hidden_layers)),
        )

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        assert self.config.moe is not None
        window = self.config.window(index)
        attention = Attention(loader, f"{prefix}.self_attn", self.cos_sin, window=window)
        return DecoderLayer(
            loader, prefix, attention, Moe(loader, prefix, self.config.moe, NAMINGS)
        )

"""Granite, dense or with experts. It scales the embeddings, queries, blocks' outputs and logits.

The residual stream is kept divided by the blocks' multiplier, so that no block need apply it. Only
norms read the stream, and they give the same values if their epsilon is scaled to match.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from kvrelay.config.model import ModelInfo, MoeConfig
from kvrelay.errors import StartupError
from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.mlp import Mlp
from kvrelay.layers.moe import STACKED, USUAL_NAMES, ExpertNames, Moe
from kvrelay.models.base import CausalLM, ForwardBatch

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader
    from kvrelay_kernels.batch import RaggedBatch


MULTIPLIERS = (
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)
_PUBLISHED = "input_linear.weight", "input_linear.weight", "output_linear.weight"
NAMINGS = (
    ExpertNames("block_sparse_moe", "router.layer.weight", *_PUBLISHED),
    ExpertNames("block_sparse_moe", "router.weight", *STACKED),
    *USUAL_NAMES,
)


class GraniteSettings(Struct):
    embedding_multiplier: float
    attention_multiplier: float  # in place of the usual 1 / sqrt(head_dim)
    residual_multiplier: float
    logits_scaling: float  # divides the logits
    attention_bias: bool
    mlp_bias: bool = False


class ScaledAttention(Attention):
    query_scale = 1.0

    def project(self, x: Tensor, batch: RaggedBatch, kv: Tensor) -> Tensor:
        return super().project(x, batch, kv).mul_(self.query_scale)


class GraniteForCausalLM(CausalLM[GraniteSettings]):
    Settings = GraniteSettings

    @classmethod
    def describe(cls, hf: Any) -> ModelInfo:
        for name in MULTIPLIERS:
            if not getattr(hf, name):
                raise StartupError(f"{name} {getattr(hf, name)} is not supported")
        return replace(super().describe(hf), norm_eps=hf.rms_norm_eps / hf.residual_multiplier**2)

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        bias = self.settings.attention_bias
        attention = ScaledAttention(
            loader, f"{prefix}.self_attn", self.cos_sin, qkv_bias=bias, output_bias=bias
        )
        attention.query_scale = self.settings.attention_multiplier * self.config.head_dim**0.5
        if moe := self.config.moe:
            return DecoderLayer(loader, prefix, attention, Moe(loader, prefix, moe, NAMINGS))
        mlp = Mlp(loader, f"{prefix}.mlp", bias=self.settings.mlp_bias)
        return DecoderLayer(loader, prefix, attention, mlp)

    def embed(self, batch: ForwardBatch) -> Tensor:
        scale = self.settings.embedding_multiplier / self.settings.residual_multiplier
        return super().embed(batch).mul_(scale)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden).mul_(1 / self.settings.logits_scaling)


class GraniteMoeForCausalLM(GraniteForCausalLM):
    @classmethod
    def describe_moe(cls, hf: Any) -> MoeConfig:
        return MoeConfig(
            experts=hf.num_local_experts,
            top_k=hf.num_experts_per_tok,
            width=hf.intermediate_size,
            normalize=True,
            layers=tuple(range(hf.num_hidden_layers)),
        )

"""Qwen3.5, Qwen3.6 and Qwen3-Next: most layers are gated delta nets, and attention is gated too.

For text, the three axes of Qwen3.5's positions are equal, and so its angles are the usual ones.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from kvrelay.config.model import ModelInfo, MoeConfig
from kvrelay.config.quantization import require
from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.gated_delta import DeltaSettings, GatedDeltaNet, InterleavedDeltaNet
from kvrelay.layers.linear import Linear
from kvrelay.layers.mlp import Mlp
from kvrelay.layers.moe import Moe
from kvrelay.layers.mtp import MtpNames
from kvrelay.models.base import CausalLM
from kvrelay.models.describing import hybrid_groups
from kvrelay.weights.shard import Projection

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader
    from kvrelay_kernels.batch import RaggedBatch

NORM_OFFSET = 1.0  # the checkpoints store each norm's weights less this


class HybridSettings(DeltaSettings):
    attention_bias: bool


class GatedAttention(Attention):
    """In `q_proj`, each head's query is followed by a gate for that head's output."""

    def __init__(self, loader: Loader, prefix: str, cos_sin: Tensor, *, bias: bool) -> None:
        super().__init__(loader, prefix, cos_sin, qkv_bias=bias, output_bias=bias, qk_norm=True)
        self.gate = Linear(loader, self._gate_rows, bias)

    def stored_as(self, prefix: str, usual: list[Projection]) -> list[Projection]:
        queries, *others = usual
        (outputs, inputs), rows = queries.shape, queries.rows
        both = replace(
            queries, shape=(2 * outputs, inputs), rows=slice(2 * rows.start, 2 * rows.stop)
        )
        query_rows, self._gate_rows = both.deinterleaved([self._head_dim] * 2)
        return [*query_rows, *others]

    def load_norms(self, loader: Loader, prefix: str) -> Tensor:
        return super().load_norms(loader, prefix) + NORM_OFFSET

    def attend(self, x: Tensor, batch: RaggedBatch, kv: Tensor) -> Tensor:
        return super().attend(x, batch, kv) * self.gate(x).sigmoid()


class MoeWithSharedExpert(Moe):
    def __init__(self, loader: Loader, layer_prefix: str, moe: MoeConfig) -> None:
        super().__init__(loader, layer_prefix, moe)
        self.shared = Mlp(loader, f"{self.prefix}.shared_expert", width=moe.shared_width)
        name = f"{self.prefix}.shared_expert_gate.weight"
        self.gate = loader.keep_plain(
            loader.plain(Projection.whole(name, 1, loader.config.hidden_size))
        )

    def __call__(self, x: Tensor, slots: Tensor | None = None) -> Tensor:
        share = self._kernels.linear(x, self.gate).sigmoid()
        return super().__call__(x, slots).addcmul_(self.shared(x), share)


class Qwen3_5ForCausalLM(CausalLM[HybridSettings]):
    Settings = HybridSettings
    DeltaNet = GatedDeltaNet
    rotates_in_part = True
    norm_offset = NORM_OFFSET

    @classmethod
    def describe(cls, hf: Any) -> ModelInfo:
        for kind in hf.layer_types:
            require("layer type", kind, ("full_attention", "linear_attention"))
        info, sizes = super().describe(hf), msgspec.convert(hf, DeltaSettings, from_attributes=True)
        recurrent = [at for at, kind in enumerate(hf.layer_types) if kind == "linear_attention"]
        gates = (info.num_layers - len(recurrent)) * info.num_heads * info.head_dim
        return msgspec.structs.replace(
            info,
            groups=hybrid_groups(info, recurrent, sizes.linear_num_key_heads, sizes.state_floats),
            other_parameters=gates * info.hidden_size
            + len(recurrent) * sizes.count_parameters(info.hidden_size),
        )

    @classmethod
    def describe_mtp(cls, hf: Any) -> bool:
        return bool(getattr(hf, "mtp_num_hidden_layers", 1))

    def mtp_names(self) -> MtpNames:
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
        return MtpNames(*norms, "mtp.fc", "mtp.layers.0", "mtp.norm")

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        mixer: GatedDeltaNet | GatedAttention
        if self.places[index].group:
            mixer = self.DeltaNet(loader, f"{prefix}.linear_attn", self.settings)
        else:
            bias = self.settings.attention_bias
            mixer = GatedAttention(loader, f"{prefix}.self_attn", self.cos_sin, bias=bias)
        mlp: Mlp | Moe
        if (moe := self.config.moe) and index in moe.layers:
            mlp = MoeWithSharedExpert(loader, prefix, moe)
        else:
            mlp = Mlp(loader, f"{prefix}.mlp")
        return DecoderLayer(loader, prefix, mixer, mlp, NORM_OFFSET)


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    @classmethod
    def describe_width(cls, hf: Any) -> int:
        return int(hf.shared_expert_intermediate_size)

    @classmethod
    def describe_moe(cls, hf: Any) -> MoeConfig:
        return _experts(hf, range(hf.num_hidden_layers), normalize=True)


class Qwen3NextForCausalLM(Qwen3_5ForCausalLM):
    DeltaNet = InterleavedDeltaNet

    @classmethod
    def describe_moe(cls, hf: Any) -> MoeConfig | None:
        step = hf.decoder_sparse_step
        sparse = range(hf.num_hidden_layers)[step - 1 :: max(1, step)]
        layers = [each for each in sparse if each not in hf.mlp_only_layers]
        return _experts(hf, layers, normalize=hf.norm_topk_prob) if hf.num_experts else None


def _experts(hf: Any, layers: list[int] | range, *, normalize: bool) -> MoeConfig:
    return MoeConfig(
        experts=hf.num_experts,
        top_k=hf.num_experts_per_tok,
        width=hf.moe_intermediate_size,
        normalize=normalize,
        layers=tuple(layers),
        shared_width=hf.shared_expert_intermediate_size,
    )

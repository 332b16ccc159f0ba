"""MiniMax M2: sigmoid experts in every layer, and queries and keys normed over all their heads."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from kvrelay.config.model import MoeConfig
from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.moe import NUMBERED, USUAL_NAMES, ExpertNames
from kvrelay.layers.sigmoid_moe import SigmoidMoe
from kvrelay.models.base import CausalLM

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader


NAMINGS = ExpertNames("block_sparse_moe", "gate.weight", *NUMBERED), *USUAL_NAMES


class MiniMaxM2Settings(Struct):
    pass


class JointlyNormedAttention(Attention):
    """A rank has only some heads, so the ranks add up their squares."""

    def __init__(self, loader: Loader, prefix: str, cos_sin: Tensor) -> None:
        import torch

        super().__init__(loader, prefix, cos_sin)
        config, shard = loader.config, loader.shard
        heads, kv_heads = shard.heads(config), shard.kv_heads(config)
        self._weights = [
            loader.vector(f"{prefix}.{name}_norm.weight", count * config.head_dim).view(count, -1)[
                part
            ]
            for name, count, part in (
                ("q", config.num_heads, heads),
                ("k", config.num_kv_heads, kv_heads),
            )
        ]
        # With more ranks than KV heads, several add the same head.
        counted = torch.tensor([config.num_heads, max(config.num_kv_heads, shard.size)])
        self._counts = (counted * config.head_dim).to(cos_sin.device)
        self._all_reduce = shard.all_reduce

    def heads(self, x: Tensor) -> Tensor:
        import torch

        qkv = super().heads(x)
        queries, keys, _ = qkv.split([len(self._weights[at]) for at in (0, 1, 1)], dim=1)
        squares = [each.flatten(1).float().square().sum(1) for each in (queries, keys)]
        means = self._all_reduce(torch.stack(squares, dim=1)) / self._counts
        lengths = (means + self._eps).sqrt()[:, :, None, None].unbind(1)
        for heads, length, weight in zip((queries, keys), lengths, self._weights, strict=True):
            heads.copy_(heads / length * weight)
        return qkv


class MiniMaxM2ForCausalLM(CausalLM[MiniMaxM2Settings]):
    Settings = MiniMaxM2Settings
    rotates_in_part = True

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
        attention = JointlyNormedAttention(loader, f"{prefix}.self_attn", self.cos_sin)
        experts = SigmoidMoe(loader, prefix, self.config.moe, NAMINGS, "e_score_correction_bias")
        return DecoderLayer(loader, prefix, attention, experts)

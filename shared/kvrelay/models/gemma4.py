"""Gemma 4. Its full layers have wider heads than its sliding ones, and may use keys as values.

The large sizes may have experts beside each MLP. The small ones give each layer an embedding of its
own, and their last layers store no KV: each reads that of the last earlier layer of its kind.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from kvrelay.config.model import ModelInfo, MoeConfig
from kvrelay.errors import StartupError
from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.embedding import Lookup
from kvrelay.layers.linear import Linear
from kvrelay.layers.mlp import Mlp
from kvrelay.layers.moe import SEPARATE, STACKED, ExpertNames, Moe
from kvrelay.layers.norm import RmsNorm
from kvrelay.layers.sandwich import SandwichLayer
from kvrelay.models.base import ForwardBatch
from kvrelay.models.describing import cache_groups
from kvrelay.models.gemma import Gemma, GemmaSettings
from kvrelay.weights.shard import Projection

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader
    from kvrelay_kernels.batch import RaggedBatch


NAMINGS = tuple(ExpertNames("", "router.proj.weight", *each) for each in (STACKED, SEPARATE))


class Gemma4Settings(GemmaSettings):
    attention_k_eq_v: bool
    num_kv_shared_layers: int
    use_double_wide_mlp: bool
    hidden_size_per_layer_input: int | None
    vocab_size_per_layer_input: int


class Gemma4Attention(Attention):
    """Its values are normed too, with no weights."""

    def load_norms(self, loader: Loader, prefix: str) -> Tensor:
        import torch.nn.functional as F

        return F.pad(super().load_norms(loader, prefix), (0, 0, 0, 1), value=1)


class KeysAsValuesAttention(Gemma4Attention):
    def stored_as(self, prefix: str, usual: list[Projection]) -> list[Projection]:
        queries, keys, _ = usual
        return [queries, keys, keys]


class BorrowingAttention(Attention):
    """It makes only queries. They are rotated beside keys and values of zeros, as if of padding."""

    def stored_as(self, prefix: str, usual: list[Projection]) -> list[Projection]:
        return usual[:1]

    def load_norms(self, loader: Loader, prefix: str) -> Tensor:
        return loader.vectors([f"{prefix}.q_norm.weight"] * 2, self._head_dim)

    def project(self, x: Tensor, batch: RaggedBatch, kv: Tensor) -> Tensor:
        import torch.nn.functional as F

        qkv = F.pad(self.heads(x), (0, 0, 0, 2 * kv.shape[3]))
        nowhere = dataclasses.replace(batch, slots=batch.slots.new_full((len(x),), -1), memo={})
        return self._kernels.rope_and_store(
            qkv, kv, nowhere, self._cos_sin, self.qk_norm, self._eps
        )


class ExpertsLayer(SandwichLayer):
    def __init__(
        self, loader: Loader, prefix: str, attention: Attention, mlp: Mlp, moe: MoeConfig
    ) -> None:
        from kvrelay_kernels.options import GELU, ExpertOptions

        super().__init__(loader, prefix, attention, mlp)
        hidden = loader.config.hidden_size
        self.experts = Moe(loader, prefix, moe, NAMINGS)
        scales = loader.float32(f"{prefix}.router.per_expert_scale", moe.experts)
        self.experts.options = ExpertOptions(activation=GELU, scales=scales)
        self.router_norm = RmsNorm(loader, f"{prefix}.router", name="scale")
        self.router_norm.weight = self.router_norm.weight * hidden**-0.5
        self.dense_norm, self.experts_norm, self.mixed_norm = (
            RmsNorm(loader, f"{prefix}.{when}_feedforward_layernorm_{number}")
            for when, number in (("post", 1), ("pre", 2), ("post", 2))
        )

    def feed_forward(self, x: Tensor, residual: Tensor, batch: RaggedBatch) -> Tensor:
        dense, _ = self.dense_norm(super().feed_forward(x, residual, batch), None)
        logits = self.experts.route(self.router_norm(residual, None)[0])
        mixed = self.experts.mix(self.experts_norm(residual, None)[0], logits, batch.slots)
        return dense.add_(self.mixed_norm(self._all_reduce(mixed), None)[0])


class LayerEmbeddings:
    """Each layer's output gates a small embedding of the token, which is added to it."""

    def __init__(self, loader: Loader, prefix: str, settings: Gemma4Settings) -> None:
        config, self.width = loader.config, settings.hidden_size_per_layer_input or 0
        hidden, width, layers = config.hidden_size, self.width, range(config.num_layers)

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            return Linear(loader, [Projection.whole(f"{prefix}.{name}.weight", outputs, inputs)])

        shape = settings.vocab_size_per_layer_input, len(layers) * width
        self.table = Lookup(loader, f"{prefix}.embed_tokens_per_layer", *shape)
        self.projection = linear("per_layer_model_projection", len(layers) * width, hidden)
        self.norm = RmsNorm(loader, f"{prefix}.per_layer_projection_norm", width)
        self.layers = [
            (
                linear(f"layers.{at}.per_layer_input_gate", width, hidden),
                linear(f"layers.{at}.per_layer_projection", hidden, width),
                RmsNorm(loader, f"{prefix}.layers.{at}.post_per_layer_input_norm"),
            )
            for at in layers
        ]
        self._kernels = loader.kernels

    def embed(self, tokens: Tensor, x: Tensor, scale: float) -> Tensor:
        """`x` is the tokens' usual embedding. Returns `[tokens, layers, width]`."""
        projected = self.projection(x).mul_(x.shape[1] ** -0.5).view(-1, self.width)
        looked_up = self.table(tokens, None).mul_(scale).view_as(projected)
        both = looked_up.add_(self.norm(projected, None)[0]).mul_(0.5**0.5)
        return both.view(len(x), -1, self.width)

    def add_to(self, x: Tensor, index: int, embedded: Tensor) -> None:
        import torch

        from kvrelay_kernels.options import GELU

        gate, projection, norm = self.layers[index]
        gated = self._kernels.activate(torch.cat([gate(x), embedded[:, index]], dim=1), GELU)
        x += norm(projection(gated), None)[0]


class Gemma4ForCausalLM(Gemma[Gemma4Settings]):
    Settings = Gemma4Settings
    rotates_in_part = True

    @classmethod
    def describe(cls, hf: Any) -> ModelInfo:
        info, own = super().describe(hf), hf.num_hidden_layers - hf.num_kv_shared_layers
        if set(info.windows[:own]) != set(info.windows):
            raise StartupError(
                f"num_kv_shared_layers {hf.num_kv_shared_layers} leaves no KV to share"
            )
        heads = [cls.describe_heads(hf, at) for at in range(info.num_layers)]
        hidden, width = info.hidden_size, hf.hidden_size_per_layer_input or 0
        others = info.num_layers * width * (hf.vocab_size_per_layer_input + 3 * hidden)
        for _, head_dim in heads[own:]:
            others += 2 * hidden * info.num_heads * head_dim
            others += 3 * hidden * info.intermediate_size * hf.use_double_wide_mlp
        groups = cache_groups(info.windows[:own], heads[:own])
        return replace(info, groups=groups, other_parameters=others)

    @classmethod
    def describe_heads(cls, hf: Any, index: int) -> tuple[int, int]:
        if hasattr(hf, "per_layer_config") and "global_head_dim" not in vars(hf):
            return super().describe_heads(hf.per_layer_config[index], index)
        # Older releases of transformers keep the fields of config.json.
        if hf.layer_types[index] == "sliding_attention":
            return super().describe_heads(hf, index)
        own = hf.attention_k_eq_v and hf.num_global_key_value_heads
        return own or hf.num_key_value_heads, hf.global_head_dim

    @classmethod
    def describe_moe(cls, hf: Any) -> MoeConfig | None:
        if not hf.enable_moe_block:
            return None
        return MoeConfig(
            experts=hf.num_experts,
            top_k=hf.top_k_experts,
            width=hf.moe_intermediate_size,
            normalize=True,
            layers=tuple(range(hf.num_hidden_layers)),
            shared_width=hf.intermediate_size,
        )

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.layer_scales = [
            loader.vector(f"{self.prefix}.layers.{at}.layer_scalar", 1)
            for at in range(len(self.layers))
        ]
        self.embeddings = None
        if self.settings.hidden_size_per_layer_input:
            self.embeddings = LayerEmbeddings(loader, self.prefix, self.settings)
            self._layer_embedding_scale = self.rounded(self.embeddings.width**0.5)
        self.weight_bytes = loader.kept_bytes

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        from kvrelay_kernels.options import GELU

        config, settings, source = self.config, self.settings, self._source(index)
        kind: type[Attention] = Gemma4Attention
        if source != index:
            kind = BorrowingAttention
        elif settings.attention_k_eq_v and not config.window(index):
            kind = KeysAsValuesAttention
        attention = kind(
            loader,
            f"{prefix}.self_attn",
            self.cos_sin_of(index),
            window=config.window(index),
            qkv_bias=settings.attention_bias,
            output_bias=settings.attention_bias,
            qk_norm=True,
            scale=1.0,
            config=config.of_group(self.places[source].group),
        )
        width = config.intermediate_size * (
            2 if source != index and settings.use_double_wide_mlp else 1
        )
        mlp = Mlp(loader, f"{prefix}.mlp", width=width, activation=GELU)
        if config.moe:
            return ExpertsLayer(loader, prefix, attention, mlp, config.moe)
        return SandwichLayer(loader, prefix, attention, mlp)

    def forward(self, batch: ForwardBatch) -> Tensor:
        x, last_with_kv = self.embed(batch), max(self.places)
        if self.embeddings:
            embedded = self.embeddings.embed(batch.ragged.tokens, x, self._layer_embedding_scale)
        for index, (layer, scale) in enumerate(zip(self.layers, self.layer_scales, strict=True)):
            self.layers_run += 1
            cache = batch.cache(self.places[self._source(index)])
            if index == last_with_kv and not batch.needs_output:
                layer.store_kv(x, None, *cache)
                return x[:0]
            x, residual = layer(x, None, *cache)
            x += residual
            if self.embeddings:
                self.embeddings.add_to(x, index, embedded)
            x *= scale
        return self.norm(x, None)[0]

    def _source(self, index: int) -> int:
        """Returns the layer whose KV this one reads."""
        if index in self.places:
            return index
        return max(at for at in self.places if self.config.window(at) == self.config.window(index))

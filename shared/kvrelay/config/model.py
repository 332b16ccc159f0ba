"""All that the gateway, the launcher and the scheduler know of a model."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from kvrelay.config.quantization import ONLINE_SCHEMES, QuantizationConfig
from kvrelay.errors import StartupError
from kvrelay.kvcache.groups import CacheGroup
from kvrelay.options import Quantization
from kvrelay.protocol.messages import Pooling


class Rope(Struct, frozen=True):
    rope_theta: float
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192
    partial_rotary_factor: float = 1.0
    # The rest are YaRN's and LongRoPE's, under transformers' names.
    attention_factor: float | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()

    def rotated_elements(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor + 1e-6)

    def is_stretched(self, context_length: int) -> bool:
        """Says whether LongRoPE takes its angles for long sequences."""
        return (
            self.rope_type == "longrope" and context_length > self.original_max_position_embeddings
        )


class MoeConfig(Struct, frozen=True):
    experts: int
    top_k: int
    width: int  # of each expert's MLP
    normalize: bool  # whether the chosen experts' shares add up to 1
    layers: tuple[int, ...]  # the others are dense
    shared_width: int = 0  # of an MLP that every token passes through too
    groups: int = 1  # `ExpertOptions` explains these
    top_groups: int = 1
    scale: float = 1.0


class EmbeddingConfig(Struct, frozen=True):
    """Its defaults are for a decoder that was saved without a head, and without those files."""

    pooling: Pooling = "lasttoken"
    normalizes: bool = True
    prompt: str = ""  # goes before every text


class ModelInfo(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The launcher makes it from config.json, so that workers need not import transformers."""

    model_class: str  # as "module:Class"
    settings: dict[str, Any]  # the fields of config.json that only that class reads
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of a dense layer's MLP
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    rope: Rope
    norm_eps: float
    tied_embeddings: bool
    dtype: str = "bfloat16"
    eos_tokens: tuple[int, ...] = ()
    image_token: int | None = None  # stands for a row of an image, in a model that takes images
    prefix: str = "model"  # of the language model's tensors
    moe: MoeConfig | None = None
    scheme: QuantizationConfig | None = None  # of a quantized checkpoint
    windows: tuple[int | None, ...] = ()  # of each layer, if any slides
    sliding_rope: Rope | None = None  # if sliding layers have their own
    groups: tuple[CacheGroup, ...] = ()  # by default one, of all the layers
    other_parameters: int = 0  # of matrices that the fields above do not imply
    is_native: bool = True  # or else it runs on transformers' modules
    embedding: EmbeddingConfig | None = None  # if it embeds, and so generates nothing
    has_mtp: bool = False  # a layer for multi-token prediction
    mtp_pool_layers: int = 0  # that the first group has beyond the model's, if that layer is in use

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def of_group(self, index: int) -> "ModelInfo":
        """Returns itself, but with the heads of one cache group. Its own are the first group's."""
        group = self.cache_groups[index]
        return msgspec.structs.replace(self, num_kv_heads=group.kv_heads, head_dim=group.head_dim)

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        usual = CacheGroup(tuple(range(self.num_layers)), self.num_kv_heads, self.head_dim)
        first, *others = self.groups or (usual,)
        added = range(self.num_layers, self.num_layers + self.mtp_pool_layers)
        return msgspec.structs.replace(first, layers=(*first.layers, *added)), *others

    def with_mtp(self, page_size: int) -> "ModelInfo":
        """A page gets the MTP layer's KV, and room in one head for its last hidden state."""
        if not self.has_mtp:
            raise StartupError(
                "--speculative mtp needs a checkpoint with an MTP layer, of Qwen3.5, DeepSeek V3, "
                "GLM or a family like them; try --speculative ngram"
            )
        room = self.cache_groups[0].halves * page_size * self.head_dim
        return msgspec.structs.replace(self, mtp_pool_layers=1 + -(-self.hidden_size // room))

    @property
    def recurrent_group(self) -> CacheGroup | None:
        return next((each for each in self.groups if each.is_recurrent), None)

    @property
    def kv_elements_per_token(self) -> int:
        return sum(group.elements_per_token for group in self.cache_groups)

    @property
    def group_size(self) -> int:
        """Counts the query heads that share a KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def num_parameters(self) -> int:
        """Counts the weights of all the matrices."""
        return self._table_parameters + self._layer_parameters(all_experts=True)

    @property
    def active_parameters(self) -> int:
        """Counts the weights of the matrices that one token passes through."""
        return self._table_parameters + self._layer_parameters(all_experts=False)

    @property
    def mlp_activations(self) -> int:
        """Counts the most elements that an MLP holds for one token."""
        dense, moe = 3 * self.intermediate_size, self.moe
        return max(dense, moe.top_k * (3 * moe.width + self.hidden_size) if moe else 0)

    def scheme_with(self, quantization: Quantization | None) -> QuantizationConfig | None:
        """Says how the layers' weights are quantized, given the value of --quantization."""
        if self.scheme and quantization not in (None, self.scheme.format):
            raise StartupError(
                f"--quantization {quantization} is for plain checkpoints, and this one is "
                f"{self.scheme.format} already ({self.scheme.method}); leave the flag out"
            )
        return self.scheme or (ONLINE_SCHEMES[quantization] if quantization else None)

    def weight_bytes(self, element_bytes: int, quantization: Quantization | None = None) -> int:
        """Estimates, before loading, what all ranks together will hold."""
        scheme = self.scheme_with(quantization)
        each = scheme.bytes_per_weight if scheme else element_bytes
        packed = self._layer_parameters(all_experts=True)
        if scheme and scheme.is_for_experts and (moe := self.moe):
            packed = 3 * self.hidden_size * moe.width * moe.experts * len(moe.layers)
        return (self.num_parameters - packed) * element_bytes + int(packed * each)

    def digest(self) -> str:
        """It leaves out the context's length, which changes KV only through LongRoPE's angles.

        It also leaves out whether the MTP layer is in use, which a gateway is not told.
        """
        unlimited = msgspec.structs.replace(self, context_length=0, mtp_pool_layers=0)
        is_stretched = self.rope.is_stretched(self.context_length)
        return sha256(msgspec.json.encode([unlimited, is_stretched])).hexdigest()[:16]

    @property
    def _table_parameters(self) -> int:
        return self.hidden_size * self.vocab_size * (1 if self.tied_embeddings else 2)

    def _layer_parameters(self, all_experts: bool) -> int:
        attention = sum(
            2 * (self.num_heads + group.kv_heads) * group.head_dim
            for group in self.cache_groups
            for layer in group.layers
            if group.halves == 2 and layer <= self.num_layers
        )
        widths = [self.intermediate_size] * self.num_layers
        if moe := self.moe:
            for layer in moe.layers:
                widths[layer] = moe.width * (moe.experts if all_experts else moe.top_k)
                widths[layer] += moe.shared_width
        mtp = 2 * self.hidden_size + 3 * widths[-1] if self.mtp_pool_layers else 0
        return self.hidden_size * (attention + 3 * sum(widths) + mtp) + self.other_parameters


def read_json(path: Path) -> dict[str, Any]:
    try:
        # Python's own parser takes the `Infinity` that Python writes, and msgspec's does not.
        fields = json.loads(path.read_text("utf-8-sig"), object_hook=_untagged)
        return msgspec.convert(fields, dict[str, Any])
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def _untagged(fields: dict[str, Any]) -> object:
    """transformers now writes such a number as `{"__float__": "Infinity"}`."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields

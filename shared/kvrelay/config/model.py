"""All that the gateway, the launcher and the scheduler know of a model."""

from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from kvrelay.config.quantization import ONLINE_SCHEMES, QuantizationConfig
from kvrelay.errors import StartupError
from kvrelay.kvcache.groups import CacheGroup
from kvrelay.options import Quantization


class Rope(Struct, frozen=True):
    rope_theta: float
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


class MoeConfig(Struct, frozen=True):
    experts: int
    top_k: int
    width: int  # of each expert's MLP
    normalize: bool  # whether the chosen experts' shares add up to 1
    layers: tuple[int, ...]  # the others are dense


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

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return (CacheGroup(tuple(range(self.num_layers)), self.num_kv_heads, self.head_dim),)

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
        layers = int(self._layer_parameters(all_experts=True) * each)
        return self._table_parameters * element_bytes + layers

    def digest(self) -> str:
        """Hashes all but the context's length, which is a limit and changes no KV."""
        unlimited = msgspec.structs.replace(self, context_length=0)
        return sha256(msgspec.json.encode(unlimited)).hexdigest()[:16]

    @property
    def _table_parameters(self) -> int:
        return self.hidden_size * self.vocab_size * (1 if self.tied_embeddings else 2)

    def _layer_parameters(self, all_experts: bool) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        widths = [self.intermediate_size] * self.num_layers
        if moe := self.moe:
            for layer in moe.layers:
                widths[layer] = moe.width * (moe.experts if all_experts else moe.top_k)
        return self.hidden_size * (self.num_layers * attention + 3 * sum(widths))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error

"""What the runner asks of a model, and the decoder that the families fill in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from kvrelay.config.model import ModelInfo, MoeConfig, Rope
from kvrelay.config.quantization import require
from kvrelay.errors import StartupError
from kvrelay.layers.embedding import Embedding
from kvrelay.layers.norm import RmsNorm
from kvrelay.layers.rotary import ROPE_TYPES, cos_sin_table

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from kvrelay.layers.decoder import DecoderLayer
    from kvrelay.weights.loader import Loader
    from kvrelay.weights.shard import Shard
    from kvrelay_kernels import Kernels
    from kvrelay_kernels.batch import RaggedBatch


S = TypeVar("S", bound=msgspec.Struct)


class ForwardBatch(NamedTuple):
    ragged: RaggedBatch  # the tokens, their positions, and their pages
    pool: Tensor  # as `CacheGroup.pool_shape` gives it
    # Some `[rows]` of the step, and the `[rows, hidden]` that replace their tokens' embeddings.
    input_embeds: tuple[Tensor, Tensor] | None = None
    needs_output: bool = True  # a prefill worker needs only the keys and values


class Model(Protocol):
    config: ModelInfo
    kernels: Kernels
    shard: Shard
    device: torch.device
    dtype: torch.dtype
    weight_bytes: int  # that this rank holds
    layers_run: int  # another thread reads it, to tell a long step from a hung one

    def forward(self, batch: ForwardBatch) -> Tensor:
        """Stores the batch's KV. Returns `[tokens, hidden]`, or no rows if it needs no output."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Takes `[rows, hidden]` to float32 `[rows, vocabulary]`."""


class CausalLM(ABC, Generic[S]):
    """A decoder is an embedding, a stack of layers, a norm and an output head.

    A family gives `Settings`, the fields of transformers' config that it reads, and `load_layer`.
    """

    Settings: type[S]
    weight_bytes = layers_run = 0

    @classmethod
    def describe(cls, hf: Any) -> ModelInfo:
        """Reads transformers' config. Raises StartupError for what would not be run exactly."""
        require("activation", hf.hidden_act, ("silu",))
        require("rope type", hf.rope_parameters["rope_type"], ROPE_TYPES)
        require("partial_rotary_factor", hf.rope_parameters.get("partial_rotary_factor", 1), (1,))
        settings = msgspec.convert(hf, cls.Settings, from_attributes=True)
        return ModelInfo(
            model_class=f"{cls.__module__}:{cls.__name__}",
            settings=msgspec.to_builtins(settings),
            vocab_size=hf.vocab_size,
            hidden_size=hf.hidden_size,
            intermediate_size=hf.intermediate_size,
            num_layers=hf.num_hidden_layers,
            num_heads=hf.num_attention_heads,
            num_kv_heads=hf.num_key_value_heads,
            head_dim=getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads,
            context_length=hf.max_position_embeddings,
            rope=msgspec.convert(hf.rope_parameters, Rope, strict=False),
            norm_eps=hf.rms_norm_eps,
            tied_embeddings=hf.tie_word_embeddings,
            moe=_checked(cls.describe_moe(hf)),
        )

    @classmethod
    def describe_moe(cls, hf: Any) -> MoeConfig | None:
        return None

    def __init__(self, loader: Loader) -> None:
        self.config = config = loader.config
        self.kernels, self.shard = loader.kernels, loader.shard
        self.settings = msgspec.convert(config.settings, self.Settings)
        self.embed_tokens = Embedding(loader, f"{config.prefix}.embed_tokens")
        self.device, self.dtype = self.embed_tokens.device, self.embed_tokens.dtype
        table = cos_sin_table(config.rope, config.head_dim, config.context_length)
        self.cos_sin = table.to(self.device)
        self.layers = [
            self.load_layer(loader, f"{config.prefix}.layers.{index}", index)
            for index in range(config.num_layers)
        ]
        self.norm = RmsNorm(loader, f"{config.prefix}.norm")
        self.weight_bytes = loader.kept_bytes
        loader.report_packing()

    @abstractmethod
    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        """Loads the layer whose tensors' names begin with `prefix`."""

    def embed(self, batch: ForwardBatch) -> Tensor:
        return self.embed_tokens(batch.ragged.tokens, batch.input_embeds)

    def forward(self, batch: ForwardBatch) -> Tensor:
        x, residual = self.embed(batch), None
        for layer, kv in zip(self.layers, batch.pool, strict=True):
            self.layers_run += 1
            if layer is self.layers[-1] and not batch.needs_output:
                layer.store_kv(x, residual, batch.ragged, kv)
                return x[:0]
            x, residual = layer(x, residual, batch.ragged, kv)
        return self.norm(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.embed_tokens.logits(hidden)


def _checked(moe: MoeConfig | None) -> MoeConfig | None:
    if moe and not 1 <= (moe.top_k or 0) <= (moe.experts or 0):
        raise StartupError(
            f"num_experts_per_tok {moe.top_k} is not between 1 and {moe.experts} experts"
        )
    return moe

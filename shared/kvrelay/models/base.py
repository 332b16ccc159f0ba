"""What the runner asks of a model, and the decoder that the families fill in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from kvrelay.config.model import ModelInfo, MoeConfig, Rope
from kvrelay.config.quantization import require
from kvrelay.errors import StartupError
from kvrelay.layers.embedding import Embedding
from kvrelay.layers.mtp import MtpLayer, MtpNames
from kvrelay.layers.norm import RmsNorm
from kvrelay.layers.rotary import cos_sin_table
from kvrelay.models.describing import cache_groups, read_rope

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from kvrelay.layers.decoder import DecoderLayer
    from kvrelay.weights.loader import Loader
    from kvrelay.weights.shard import Shard
    from kvrelay_kernels import Kernels
    from kvrelay_kernels.batch import RaggedBatch


S = TypeVar("S", bound=msgspec.Struct)

# A checkpoint with a vision tower has its language model under one of these.
NESTED_PREFIXES = "model.language_model", "language_model.model"


class Place(NamedTuple):
    """It says where a layer's KV is."""

    group: int
    layer: int  # among that group's


class ForwardBatch(NamedTuple):
    ragged: RaggedBatch  # the tokens, their positions, and their pages
    pool: Tensor  # as `CacheGroup.pool_shape` gives it
    # Some `[rows]` of the step, and the `[rows, hidden]` that replace their tokens' embeddings.
    input_embeds: tuple[Tensor, Tensor] | None = None
    needs_output: bool = True  # a prefill worker needs only the keys and values
    second_group: tuple[RaggedBatch, Tensor] | None = None  # its own step and pool

    def cache(self, place: Place) -> tuple[RaggedBatch, Tensor]:
        """Returns the step as one layer sees it, and that layer of its pool."""
        ragged, pool = (place.group and self.second_group) or (self.ragged, self.pool)
        return ragged, pool[place.layer]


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
    rotates_in_part = False  # transformers ignores `partial_rotary_factor` for most families
    norm_offset = 0.0  # is added to the weights of the last norm

    @classmethod
    def describe(cls, hf: Any) -> ModelInfo:
        """Reads transformers' config. Raises StartupError for what would not be run exactly."""
        cls.describe_activation(hf)
        (rope, *sliding_rope), windows = cls.describe_ropes(hf), cls.describe_windows(hf)
        if not cls.rotates_in_part:
            require("partial_rotary_factor", rope.partial_rotary_factor, (1,))
        context = hf.max_position_embeddings
        if rope.rope_type == "yarn":  # It is often turned on with the context left as it was.
            context = max(context, int(rope.original_max_position_embeddings * rope.factor))
        heads = [cls.describe_heads(hf, at) for at in range(hf.num_hidden_layers)]
        groups = cache_groups(windows, heads, context)
        settings = msgspec.convert(hf, cls.Settings, from_attributes=True)
        return ModelInfo(
            model_class=f"{cls.__module__}:{cls.__name__}",
            settings=msgspec.to_builtins(settings),
            vocab_size=hf.vocab_size,
            hidden_size=hf.hidden_size,
            intermediate_size=cls.describe_width(hf),
            num_layers=hf.num_hidden_layers,
            num_heads=hf.num_attention_heads,
            num_kv_heads=groups[0].kv_heads,
            head_dim=groups[0].head_dim,
            context_length=context,
            rope=rope,
            norm_eps=hf.rms_norm_eps,
            tied_embeddings=getattr(hf, "tie_word_embeddings", False),
            moe=_checked(cls.describe_moe(hf)),
            windows=tuple(windows) if any(windows) else (),
            sliding_rope=next(iter(sliding_rope), None),
            groups=groups if groups[1:] else (),
            has_mtp=cls.describe_mtp(hf),
        )

    @classmethod
    def describe_activation(cls, hf: Any) -> None:
        require("activation", hf.hidden_act, ("silu",))

    @classmethod
    def describe_ropes(cls, hf: Any) -> list[Rope]:
        """Returns the model's, and then the sliding layers' if they have their own."""
        return [read_rope(hf.rope_parameters, hf.max_position_embeddings)]

    @classmethod
    def describe_windows(cls, hf: Any) -> list[int | None]:
        return [None] * int(hf.num_hidden_layers)

    @classmethod
    def describe_heads(cls, hf: Any, index: int) -> tuple[int, int]:
        """Returns a layer's number of KV heads, and their size."""
        head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
        return hf.num_key_value_heads, head_dim

    @classmethod
    def describe_width(cls, hf: Any) -> int:
        """Returns that of a dense layer's MLP."""
        return int(hf.intermediate_size)

    @classmethod
    def describe_moe(cls, hf: Any) -> MoeConfig | None:
        return None

    @classmethod
    def describe_mtp(cls, hf: Any) -> bool:
        """Says whether the checkpoint may have a layer for multi-token prediction."""
        return False

    def __init__(self, loader: Loader) -> None:
        self.config = config = loader.config
        self.kernels, self.shard = loader.kernels, loader.shard
        self.settings = msgspec.convert(config.settings, self.Settings)
        if loader.has("embed_tokens.weight"):
            loader.nest(config.prefix)
        nested = (each for each in NESTED_PREFIXES if loader.has(f"{each}.embed_tokens.weight"))
        self.prefix = prefix = next(nested, config.prefix)
        self.places = {
            layer: Place(index, at)
            for index, group in enumerate(config.cache_groups)
            for at, layer in enumerate(group.layers)
        }
        self.embed_tokens = Embedding(loader, f"{prefix}.embed_tokens")
        self.device, self.dtype = self.embed_tokens.device, self.embed_tokens.dtype
        table = cos_sin_table(config.rope, config.head_dim, config.context_length)
        self.cos_sin = table.to(self.device)
        self.layers = [
            self.load_layer(loader, f"{prefix}.layers.{index}", index)
            for index in range(config.num_layers)
        ]
        self.norm = RmsNorm(loader, f"{prefix}.norm", offset=self.norm_offset)
        self.mtp = self._load_mtp(loader) if config.mtp_pool_layers else None
        self.weight_bytes = loader.kept_bytes
        loader.report_packing()

    @abstractmethod
    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        """Loads the layer whose tensors' names begin with `prefix`."""

    def mtp_names(self) -> MtpNames:
        return MtpNames.in_layer(f"{self.prefix}.layers.{self.config.num_layers}")

    def _load_mtp(self, loader: Loader) -> MtpLayer:
        """Its block is like the model's last layer with attention."""
        names, config = self.mtp_names(), self.config
        like = config.cache_groups[0].layers[-1 - config.mtp_pool_layers]
        try:
            return MtpLayer(
                loader, names, self.load_layer(loader, names.block, like), self.norm_offset
            )
        except StartupError as error:
            raise StartupError(f"--speculative mtp cannot load the MTP layer: {error}") from error

    def embed(self, batch: ForwardBatch) -> Tensor:
        return self.embed_tokens(batch.ragged.tokens, batch.input_embeds)

    def forward(self, batch: ForwardBatch) -> Tensor:
        x, residual = self.embed(batch), None
        for index, layer in enumerate(self.layers):
            self.layers_run += 1
            cache = batch.cache(self.places[index])
            if layer is self.layers[-1] and not batch.needs_output:
                layer.store_kv(x, residual, *cache)
                return x[:0]
            x, residual = layer(x, residual, *cache)
        return self.norm(x, residual)[0]

    def forward_mtp(self, batch: ForwardBatch, previous: Tensor) -> Tensor:
        """Is `forward` for the MTP layer. On all ranks but the first, `previous` holds zeros."""
        assert self.mtp is not None
        inputs = self.embed(batch), self.shard.all_reduce(previous)
        cache = batch.cache(self.places[self.config.num_layers])
        if batch.needs_output:
            return self.mtp(*inputs, *cache)
        self.mtp.store_kv(*inputs, *cache)
        return previous[:0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.embed_tokens.logits(hidden)


def _checked(moe: MoeConfig | None) -> MoeConfig | None:
    if moe and not 1 <= (moe.top_k or 0) <= (moe.experts or 0):
        raise StartupError(
            f"num_experts_per_tok {moe.top_k} is not between 1 and {moe.experts} experts"
        )
    return moe

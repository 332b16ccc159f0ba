"""The model classes of release 0.1.0, where flags in one config chose what a decoder did."""

from pathlib import Path
from typing import Any, cast

import msgspec
import torch
import torch.nn.functional as F
from msgspec import Struct
from msgspec.structs import asdict, force_setattr, replace
from torch import Tensor

from kvrelay.config.model import ModelInfo, MoeConfig
from kvrelay.layers import linear
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.mlp import Mlp
from kvrelay.layers.moe import Moe
from kvrelay.layers.rotary import cos_sin_table
from kvrelay.models import granite, mixtral
from kvrelay.models.base import CausalLM, ForwardBatch
from kvrelay.models.registry import IMAGE_MODELS, TEXT_MODELS, read_model_info
from kvrelay.weights.checkpoint import Weights
from kvrelay.weights.loader import PLAIN, Loader, Storage
from kvrelay.weights.shard import WHOLE, Projection, Shard
from kvrelay_kernels import Kernels, reference
from kvrelay_kernels.batch import RaggedBatch
from kvrelay_kernels.matrix import PackedWeight

FAMILIES = {name: family.__name__ for name, family in TEXT_MODELS.items()}
IMAGE_FAMILIES = {name: family.__name__ for name, family in IMAGE_MODELS.items()}
NAMINGS = tuple(dict.fromkeys((*mixtral.NAMINGS, *granite.NAMINGS)))
TYPICAL_ROWS = 8
FLOAT32_ROUNDING = 2.0**-24
_FLAGGED = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "granite")


class Multipliers(Struct, frozen=True):
    embedding: float = 1.0
    queries: float = 1.0  # besides the usual 1 / sqrt(head_dim)
    residual: float = 1.0
    logits: float = 1.0


class _Flags(Struct):
    windows: tuple[int | None, ...]
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    multipliers: Multipliers | None


class ModelConfig(ModelInfo, frozen=True, kw_only=True):
    """Its flags travel in `settings`, so that a worker in another process builds a `Decoder`."""

    model_class: str = "kvrelay_compat.models:_build_decoder"
    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    num_layers: int = 0
    windows: tuple[int | None, ...]
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    mixture: MoeConfig | None = None
    multipliers: Multipliers | None = None

    def __post_init__(self) -> None:
        flags = msgspec.convert(self, _Flags, from_attributes=True)
        force_setattr(self, "settings", msgspec.to_builtins(flags))
        force_setattr(self, "num_layers", len(self.windows))
        force_setattr(self, "moe", self.mixture)

    def __hash__(self) -> int:
        return hash(self.digest())


def read_config(folder: Path) -> ModelInfo:
    return _with_flags(read_model_info(folder))


def _with_flags(info: ModelInfo) -> ModelInfo:
    """A family that flags cannot describe is left as it is."""
    family, given = info.model_class.partition(":")[0].rpartition(".")[2], info.settings
    if family not in _FLAGGED:
        return info
    bias, multipliers = given.get("attention_bias", False), None
    if family == "granite":
        multipliers = Multipliers(
            given["embedding_multiplier"],
            given["attention_multiplier"] * info.head_dim**0.5,
            given["residual_multiplier"],
            1 / given["logits_scaling"],
        )
        info = replace(info, norm_eps=info.norm_eps * multipliers.residual**2)
    return ModelConfig(
        **{k: v for k, v in asdict(info).items() if k not in ("model_class", "windows", "groups")},
        windows=tuple(map(info.window, range(info.num_layers))),
        qk_norm=family.startswith("qwen3"),
        qkv_bias=bias or family == "qwen2",
        output_bias=bias,
        mlp_bias=given.get("mlp_bias", False),
        mixture=info.moe,
        multipliers=multipliers,
    )


class QuantizedLinear(linear.Linear):
    def __init__(
        self, loader: Loader, parts: list[Projection], bias: bool, kernels: Kernels
    ) -> None:
        own = Loader(loader.config, loader.weights, loader.storage, kernels)
        super().__init__(own, parts, bias)
        self.nbytes = own.kept_bytes


class Linear(QuantizedLinear):
    def __init__(
        self,
        weights: Weights,
        inputs: int,
        outputs: dict[str, int],
        bias: bool,
        *,
        rows: list[slice] | None = None,
        columns: slice | None = None,
        storage: Storage = PLAIN,
    ) -> None:
        loader = Loader(cast(ModelInfo, _Unquantized()), weights, storage)
        super().__init__(loader, _projections(inputs, outputs, rows, columns), bias, reference)

    @property
    def weight(self) -> Tensor:
        return self.matrix.weights()[0]


class _Unquantized:
    """This is all that a loader of plain projections asks of a config."""

    def scheme_with(self, quantization: object) -> None:
        return None

    scheme = None


def load_linear(
    loader: Loader,
    kernels: Kernels,
    inputs: int,
    outputs: dict[str, int],
    bias: bool,
    *,
    rows: list[slice] | None = None,
    columns: slice | None = None,
) -> QuantizedLinear:
    parts = _projections(inputs, outputs, rows, columns)
    if any(loader.is_quantized(part.name) for part in parts):
        return QuantizedLinear(loader, parts, bias, kernels)
    weights, storage = loader.weights, loader.storage
    return Linear(weights, inputs, outputs, bias, rows=rows, columns=columns, storage=storage)


def _projections(
    inputs: int, outputs: dict[str, int], rows: list[slice] | None, columns: slice | None
) -> list[Projection]:
    rows = rows or [slice(0, count) for count in outputs.values()]
    return [
        Projection(f"{name}.weight", (count, inputs), part, columns or slice(0, inputs))
        for (name, count), part in zip(outputs.items(), rows, strict=True)
    ]


def count_bytes(*held: object) -> int:
    return sum(getattr(each, "nbytes", 0) for each in held)


class Experts(Moe):
    def __init__(
        self,
        loader: Loader,
        prefix: str,
        mixture: MoeConfig,
        hidden: int,
        part: slice,
        kernels: Kernels,
    ) -> None:
        config = replace(loader.config, hidden_size=hidden)
        own = Loader(config, loader.weights, loader.storage, kernels)
        vars(own)["mlp_part"] = lambda _: part
        super().__init__(own, prefix, mixture, NAMINGS)
        self.nbytes = own.kept_bytes


class Layer(DecoderLayer):
    def __init__(
        self,
        config: ModelInfo,
        weights: Weights,
        index: int,
        shard: Shard = WHOLE,
        storage: Storage = PLAIN,
        kernels: Kernels = reference,
    ) -> None:
        loader = _loader(config, weights, kernels, shard, storage)
        self._load(loader, index, cos_sin_table(config.rope, config.head_dim, 0))

    def _load(self, loader: Loader, index: int, cos_sin: Tensor) -> None:
        flags, moe = msgspec.convert(loader.config.settings, _Flags), loader.config.moe
        prefix = f"{loader.config.prefix}.layers.{index}"
        attention = granite.ScaledAttention(
            loader,
            f"{prefix}.self_attn",
            cos_sin,
            window=flags.windows[index],
            qkv_bias=flags.qkv_bias,
            output_bias=flags.output_bias,
            qk_norm=flags.qk_norm,
        )
        attention.query_scale = (flags.multipliers or Multipliers()).queries
        self.experts = Moe(loader, prefix, moe, NAMINGS) if moe and index in moe.layers else None
        mlp = self.experts or Mlp(loader, f"{prefix}.mlp", bias=flags.mlp_bias)
        super().__init__(loader, prefix, attention, mlp)
        self.window, self.qk_norm = attention.window, attention.qk_norm
        self.qkv, self.output = attention.qkv, attention.output
        self._dense = [self.qkv, self.output]
        if isinstance(mlp, Mlp):
            self.gate_up, self.down = mlp.gate_up, mlp.down
            self._dense += mlp.gate_up, mlp.down
        for each in self._dense:
            if each.matrix.format == "plain":
                each.__class__ = Linear  # which has `weight`

    @property
    def matrices(self) -> list[PackedWeight]:
        dense = [each.matrix for each in self._dense if each.matrix.format != "plain"]
        return dense + ([self.experts.gate_up, self.experts.down] if self.experts else [])


class Decoder(CausalLM[_Flags]):
    Settings = _Flags

    def __init__(
        self,
        config: ModelInfo,
        weights: Weights,
        kernels: Kernels,
        shard: Shard = WHOLE,
        storage: Storage = PLAIN,
    ) -> None:
        super().__init__(_loader(config, weights, kernels, shard, storage))
        self.config, self.final_norm = config, self.norm.weight
        self._scale = self.settings.multipliers or Multipliers()

    @property
    def embedding(self) -> Tensor:
        return self.embed_tokens.table.weights()[0].to(self.dtype)

    @property
    def head(self) -> Tensor:
        return self.embed_tokens.head.weights()[0].to(self.dtype)

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        layer = Layer.__new__(Layer)
        layer._load(loader, index, self.cos_sin)
        return layer

    def embed(self, batch: ForwardBatch) -> Tensor:
        return super().embed(batch).mul_(self._scale.embedding / self._scale.residual)

    def forward(
        self,
        batch: ForwardBatch | RaggedBatch,
        pool: Tensor | None = None,
        *,
        kv_only: bool = False,
        embeddings: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        if isinstance(batch, RaggedBatch):
            assert pool is not None
            batch = ForwardBatch(batch, pool, embeddings, not kv_only)
        return super().forward(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden).mul_(self._scale.logits)


def _build_decoder(loader: Loader) -> Decoder:
    return Decoder(loader.config, loader.weights, loader.kernels, loader.shard, loader.storage)


def _loader(
    config: ModelInfo, weights: Weights, kernels: Kernels, shard: Shard, storage: Storage
) -> Loader:
    """Its config has the epsilon that `kvrelay.models.granite` explains."""
    config = _with_flags(config)
    scale = msgspec.convert(config.settings, _Flags).multipliers or Multipliers()
    scaled = replace(config, norm_eps=config.norm_eps / scale.residual**2)
    return Loader(scaled, weights, storage, kernels, shard)


class HalfMatrix:
    """It multiplies in float32, by weights that it holds as float16."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight.half()
        self.nbytes = self._weight.nbytes

    def to_dense(self) -> Tensor:
        return self._weight.float()

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.to_dense(), bias)


Packed = Tensor | HalfMatrix


def pack(weight: Tensor) -> Packed:
    is_halved = weight.is_cpu and weight.dtype == torch.float32 and fits_float16(weight)
    return HalfMatrix(weight) if is_halved else weight


def fits_float16(weight: Tensor) -> bool:
    """Says whether float16 loses less of it than float32's own rounding would."""
    return bool(torch.dist(weight.half(), weight) <= FLOAT32_ROUNDING * weight.norm())


def multiply(x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
    return packed.multiply(x, bias) if isinstance(packed, HalfMatrix) else F.linear(x, packed, bias)

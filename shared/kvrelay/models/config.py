"""A model's shape, reduced to what the decoder needs. The families differ only here."""

from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from kvrelay.errors import StartupError
from kvrelay.models.schemes import AS_IT_LOADS, Scheme, read_scheme, require
from kvrelay.options import Quantization

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "granite": "GraniteForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
}
IMAGE_FAMILIES = {"idefics3": "Idefics3ForConditionalGeneration"}
ROPE_TYPES = ("default", "linear", "llama3")


class Rope(Struct, frozen=True):
    rope_theta: float
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


class Mixture(Struct, frozen=True):
    experts: int
    top_k: int
    width: int  # of each expert's MLP
    normalize: bool  # whether the chosen experts' shares add up to 1
    layers: tuple[int, ...]  # the others are dense


class Multipliers(Struct, frozen=True):
    """Granite's. Each is 1 in other families."""

    embedding: float = 1.0
    queries: float = 1.0  # besides the usual 1 / sqrt(head_dim)
    residual: float = 1.0  # of each block's output
    logits: float = 1.0


class ModelConfig(Struct, frozen=True, kw_only=True, omit_defaults=True):
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of a dense layer's MLP
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # each layer's sliding window
    context_length: int
    rope: Rope
    norm_eps: float
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    dtype: str
    eos_tokens: tuple[int, ...]
    image_token: int | None = None  # stands for a row of an image, in a model that takes images
    prefix: str = "model"  # of the language model's tensors
    mixture: Mixture | None = None
    multipliers: Multipliers | None = None
    scheme: Scheme | None = None  # of a quantized checkpoint

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def group_size(self) -> int:
        """Query heads for each KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def num_parameters(self) -> int:
        """Of the matrices."""
        return self._table_parameters + self._layer_parameters(all_experts=True)

    @property
    def active_parameters(self) -> int:
        """Of the matrices that one token passes through."""
        return self._table_parameters + self._layer_parameters(all_experts=False)

    @property
    def _table_parameters(self) -> int:
        return self.hidden_size * self.vocab_size * (1 if self.tied_embeddings else 2)

    def _layer_parameters(self, all_experts: bool) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        widths = [self.intermediate_size] * self.num_layers
        if mixture := self.mixture:
            for layer in mixture.layers:
                widths[layer] = mixture.width * (mixture.experts if all_experts else mixture.top_k)
        return self.hidden_size * (self.num_layers * attention + 3 * sum(widths))

    @property
    def mlp_activations(self) -> int:
        """The most elements that an MLP holds for one token."""
        dense, mixture = 3 * self.intermediate_size, self.mixture
        return max(dense, mixture.top_k * (3 * mixture.width + self.hidden_size) if mixture else 0)

    def scheme_with(self, quantization: Quantization | None) -> Scheme | None:
        """How the layers' weights are held, given --quantization."""
        if self.scheme and quantization not in (None, self.scheme.format):
            raise StartupError(
                f"--quantization {quantization} is for plain checkpoints, and this one is "
                f"{self.scheme.format} already ({self.scheme.method}); leave the flag out"
            )
        return self.scheme or (AS_IT_LOADS[quantization] if quantization else None)

    def weight_bytes(self, element_bytes: int, quantization: Quantization | None = None) -> int:
        """An estimate from before loading, for all ranks together."""
        scheme = self.scheme_with(quantization)
        each = scheme.bytes_per_weight if scheme else element_bytes
        layers = int(self._layer_parameters(all_experts=True) * each)
        return self._table_parameters * element_bytes + layers

    @property
    def kv_elements_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim

    def digest(self) -> str:
        """Leaves out the context's length, which is a limit and changes no KV."""
        unlimited = msgspec.structs.replace(self, context_length=0)
        return sha256(msgspec.json.encode(unlimited)).hexdigest()[:16]


def read_config(folder: Path) -> ModelConfig:
    """Raises StartupError, naming the feature, for a model that would not be run exactly."""
    if not (folder / "config.json").exists():
        raise StartupError(
            f"{folder} has no config.json; MODEL must be in transformers' format, "
            "and not GGUF or an adapter"
        )
    # Only the launcher reads configs; workers get the result, and so start without transformers.
    from transformers import AutoConfig

    raw = read_json(folder / "config.json")
    known = FAMILIES | IMAGE_FAMILIES
    for architecture in raw.get("architectures") or ():
        require("architecture", architecture, tuple(known.values()))
    require("model_type", family := raw.get("model_type"), tuple(known))
    quantization = raw.pop("quantization_config", None)
    scheme = read_scheme(quantization) if quantization else None
    try:
        # transformers knows each family's defaults, and the older spellings of its fields.
        hf = AutoConfig.for_model(**raw)
    except Exception as error:
        raise StartupError(f"{folder / 'config.json'} is not valid: {error}") from error
    whole, takes_images = hf, family in IMAGE_FAMILIES
    if takes_images:
        hf = whole.text_config
        require("language model", family := hf.model_type, tuple(FAMILIES))
    require("activation", hf.hidden_act, ("silu",))
    require("rope type", hf.rope_parameters["rope_type"], ROPE_TYPES)
    require("partial_rotary_factor", hf.rope_parameters.get("partial_rotary_factor", 1), (1,))

    window = None if family in ("llama", "granite", "granitemoe") else hf.sliding_window
    layer_types = (
        hf.layer_types if family in ("qwen2", "qwen3") else ["sliding"] * hf.num_hidden_layers
    )
    attention_bias = family not in ("mistral", "mixtral", "qwen2") and hf.attention_bias
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    return ModelConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        intermediate_size=hf.intermediate_size,
        num_heads=hf.num_attention_heads,
        num_kv_heads=hf.num_key_value_heads,
        head_dim=head_dim,
        windows=tuple(window if kind.startswith("sliding") else None for kind in layer_types),
        context_length=hf.max_position_embeddings,
        rope=msgspec.convert(hf.rope_parameters, Rope, strict=False),
        norm_eps=hf.rms_norm_eps,
        qk_norm=family in ("qwen3", "qwen3_moe"),
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family in ("llama", "granite") and hf.mlp_bias,
        tied_embeddings=whole.tie_word_embeddings,
        dtype=str(whole.dtype or hf.dtype or "bfloat16").removeprefix("torch."),
        eos_tokens=_eos_tokens(folder, hf.eos_token_id, hf.vocab_size),
        image_token=whole.image_token_id if takes_images else None,
        prefix="model.text_model" if takes_images else "model",
        mixture=_mixture(hf),
        multipliers=_multipliers(hf, head_dim) if family in ("granite", "granitemoe") else None,
        scheme=scheme,
    )


def _mixture(hf: Any) -> Mixture | None:
    layers = tuple(range(hf.num_hidden_layers))
    if hf.model_type in ("mixtral", "granitemoe"):
        experts, width, normalize = hf.num_local_experts, hf.intermediate_size, True
    elif hf.model_type == "qwen3_moe" and hf.num_experts:
        experts, width, normalize = hf.num_experts, hf.moe_intermediate_size, hf.norm_topk_prob
        every = layers[hf.decoder_sparse_step - 1 :: max(1, hf.decoder_sparse_step)]
        layers = tuple(layer for layer in every if layer not in hf.mlp_only_layers)
    else:
        return None
    if not 1 <= (hf.num_experts_per_tok or 0) <= (experts or 0):
        raise StartupError(
            f"num_experts_per_tok {hf.num_experts_per_tok} is not between 1 and {experts} experts"
        )
    return Mixture(experts, hf.num_experts_per_tok, width, normalize, layers)


def _multipliers(hf: Any, head_dim: int) -> Multipliers:
    for name in (
        "embedding_multiplier",
        "attention_multiplier",
        "residual_multiplier",
        "logits_scaling",
    ):
        if not getattr(hf, name):
            raise StartupError(f"{name} {getattr(hf, name)} is not supported")
    return Multipliers(
        hf.embedding_multiplier,
        hf.attention_multiplier * head_dim**0.5,
        hf.residual_multiplier,
        1 / hf.logits_scaling,
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def _eos_tokens(folder: Path, eos: int | list[int] | None, vocab_size: int) -> tuple[int, ...]:
    if (path := folder / "generation_config.json").exists():
        generation_eos = read_json(path).get("eos_token_id")
        eos = eos if generation_eos is None else generation_eos
    tokens = [eos] if isinstance(eos, int) else eos or []
    return tuple(token for token in tokens if 0 <= token < vocab_size)

"""A model's shape, reduced to what the decoder needs. The families differ only here."""

from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from kvrelay.errors import StartupError

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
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


class ModelConfig(Struct, frozen=True, kw_only=True, omit_defaults=True):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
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
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        layers = self.num_layers * (attention + 3 * self.intermediate_size)
        return self.hidden_size * (layers + self.vocab_size * (1 if self.tied_embeddings else 2))

    @property
    def kv_elements_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim

    def digest(self) -> str:
        """Leaves out the context's length, which is a limit and changes no KV."""
        unlimited = msgspec.structs.replace(self, context_length=0)
        return sha256(msgspec.json.encode(unlimited)).hexdigest()[:16]


def read_config(folder: Path) -> ModelConfig:
    """Raises StartupError, naming the feature, for a model that would not be run exactly."""
    # Only the launcher reads configs; workers get the result, and so start without transformers.
    from transformers import AutoConfig

    raw = read_json(folder / "config.json")
    known = FAMILIES | IMAGE_FAMILIES
    for architecture in raw.get("architectures") or ():
        _require("architecture", architecture, tuple(known.values()))
    _require("model_type", family := raw.get("model_type"), tuple(known))
    if quantization := raw.get("quantization_config"):
        raise StartupError(f"quantization {quantization.get('quant_method')!r} is not supported")
    try:
        # transformers knows each family's defaults, and the older spellings of its fields.
        hf = AutoConfig.for_model(**raw)
    except Exception as error:
        raise StartupError(f"{folder / 'config.json'} is not valid: {error}") from error
    whole, takes_images = hf, family in IMAGE_FAMILIES
    if takes_images:
        hf = whole.text_config
        _require("language model", family := hf.model_type, tuple(FAMILIES))
    _require("activation", hf.hidden_act, ("silu",))
    _require("rope type", hf.rope_parameters["rope_type"], ROPE_TYPES)
    _require("partial_rotary_factor", hf.rope_parameters.get("partial_rotary_factor", 1), (1,))

    window = None if family == "llama" else hf.sliding_window
    layer_types = (
        hf.layer_types if family in ("qwen2", "qwen3") else ["sliding"] * hf.num_hidden_layers
    )
    attention_bias = family in ("llama", "qwen3") and hf.attention_bias
    return ModelConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        intermediate_size=hf.intermediate_size,
        num_heads=hf.num_attention_heads,
        num_kv_heads=hf.num_key_value_heads,
        head_dim=getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads,
        windows=tuple(window if kind.startswith("sliding") else None for kind in layer_types),
        context_length=hf.max_position_embeddings,
        rope=msgspec.convert(hf.rope_parameters, Rope, strict=False),
        norm_eps=hf.rms_norm_eps,
        qk_norm=family == "qwen3",
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family == "llama" and hf.mlp_bias,
        tied_embeddings=whole.tie_word_embeddings,
        dtype=str(whole.dtype or hf.dtype or "bfloat16").removeprefix("torch."),
        eos_tokens=_eos_tokens(folder, hf.eos_token_id, hf.vocab_size),
        image_token=whole.image_token_id if takes_images else None,
        prefix="model.text_model" if takes_images else "model",
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def _require(what: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise StartupError(f"{what} {value!r} is not supported; kvrelay runs {choices}")


def _eos_tokens(folder: Path, eos: int | list[int] | None, vocab_size: int) -> tuple[int, ...]:
    if (path := folder / "generation_config.json").exists():
        generation_eos = read_json(path).get("eos_token_id")
        eos = eos if generation_eos is None else generation_eos
    tokens = [eos] if isinstance(eos, int) else eos or []
    return tuple(token for token in tokens if 0 <= token < vocab_size)

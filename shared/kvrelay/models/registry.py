"""Finds the family that a checkpoint belongs to."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from kvrelay.config.embedding import read_embedding_config
from kvrelay.config.model import EmbeddingConfig, ModelInfo, read_json
from kvrelay.config.quantization import QuantizationConfig, read_scheme, require
from kvrelay.errors import StartupError
from kvrelay.models.base import CausalLM, Model
from kvrelay.models.deepseek_v3 import DeepseekV3ForCausalLM, Glm4MoeLiteForCausalLM
from kvrelay.models.fallback import TransformersForCausalLM
from kvrelay.models.gemma import Gemma3ForCausalLM
from kvrelay.models.gemma4 import Gemma4ForCausalLM
from kvrelay.models.glm4_moe import Glm4MoeForCausalLM
from kvrelay.models.gpt_oss import GptOssForCausalLM
from kvrelay.models.granite import GraniteForCausalLM, GraniteMoeForCausalLM
from kvrelay.models.idefics3 import Idefics3ForConditionalGeneration
from kvrelay.models.llama import LlamaForCausalLM
from kvrelay.models.minimax_m2 import MiniMaxM2ForCausalLM
from kvrelay.models.ministral3 import Ministral3ForCausalLM
from kvrelay.models.mistral import MistralForCausalLM
from kvrelay.models.mixtral import MixtralForCausalLM
from kvrelay.models.phi3 import Phi3ForCausalLM
from kvrelay.models.qwen2 import Qwen2ForCausalLM
from kvrelay.models.qwen3 import Qwen3ForCausalLM, Qwen3VLTextModel
from kvrelay.models.qwen3_5 import Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM, Qwen3NextForCausalLM
from kvrelay.models.qwen3_moe import Qwen3MoeForCausalLM
from kvrelay.models.smollm3 import SmolLM3ForCausalLM
from kvrelay.options import ModelImpl

if TYPE_CHECKING:
    from kvrelay.weights.loader import Loader


# The keys are config.json's `model_type`, and each class is named as its `architectures` has it.
TEXT_MODELS: dict[str, type[CausalLM[Any]]] = {
    "llama": LlamaForCausalLM,
    "mistral": MistralForCausalLM,
    "qwen2": Qwen2ForCausalLM,
    "qwen3": Qwen3ForCausalLM,
    "granite": GraniteForCausalLM,
    "mixtral": MixtralForCausalLM,
    "qwen3_moe": Qwen3MoeForCausalLM,
    "granitemoe": GraniteMoeForCausalLM,
    "deepseek_v3": DeepseekV3ForCausalLM,
    "glm4_moe_lite": Glm4MoeLiteForCausalLM,
    "gemma3_text": Gemma3ForCausalLM,
    "gemma4_text": Gemma4ForCausalLM,
    "glm4_moe": Glm4MoeForCausalLM,
    "gpt_oss": GptOssForCausalLM,
    "minimax_m2": MiniMaxM2ForCausalLM,
    "ministral3": Ministral3ForCausalLM,
    "phi3": Phi3ForCausalLM,
    "smollm3": SmolLM3ForCausalLM,
    "qwen3_vl_text": Qwen3VLTextModel,
    "qwen3_5_text": Qwen3_5ForCausalLM,
    "qwen3_5_moe_text": Qwen3_5MoeForCausalLM,
    "qwen3_next": Qwen3NextForCausalLM,
}
# These have a vision tower that is not loaded. Their `text_config` is one of the above.
SERVED_AS_TEXT = "gemma3", "gemma4", "kimi_k25", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl"
# transformers knows this one only by the architecture that it shares.
SAME_AS = {"kimi_k2": "deepseek_v3"}
IMAGE_MODELS = {"idefics3": Idefics3ForConditionalGeneration}


def read_model_info(
    folder: Path, overrides: dict[str, Any] | None = None, impl: ModelImpl = "auto"
) -> ModelInfo:
    """Raises StartupError, naming the feature, for a model that would not be run exactly.

    `overrides` replace fields of config.json. An object is merged into the one that is there.
    """
    if not (path := folder / "config.json").exists():
        raise StartupError(
            f"{folder} has no config.json; MODEL must be in transformers' format, "
            "and not GGUF or an adapter"
        )
    from transformers import AutoConfig  # it takes seconds, and `serve`'s workers never need it

    raw = _overridden(read_json(path), overrides or {})
    kind = raw["model_type"] = SAME_AS.get(str(raw.get("model_type")), raw.get("model_type"))
    is_headless = _check_kind(kind, raw.get("architectures") or ())
    embedding = read_embedding_config(folder) or (EmbeddingConfig() if is_headless else None)
    if embedding:
        require("is_causal", raw.get("is_causal", True), (True,))
    scheme = _quantization(folder, raw)
    try:
        # transformers knows each family's defaults, and the older spellings of its fields.
        hf = AutoConfig.for_model(**raw)
    except Exception as error:
        raise StartupError(f"{path} is not valid: {' '.join(str(error).split())}") from error

    image_model = IMAGE_MODELS.get(str(kind))
    text = hf.text_config if image_model or kind in SERVED_AS_TEXT else hf
    if text is not hf:
        require("language model", text.model_type, tuple(TEXT_MODELS))
    native = None if impl == "transformers" else TEXT_MODELS.get(text.model_type)
    if impl == "native" and not native:
        raise StartupError(f"model_type {kind!r} has no native family; leave out --model-impl")
    try:
        info = native.describe(text) if native else TransformersForCausalLM.describe(hf)
    except (msgspec.ValidationError, LookupError) as error:
        raise StartupError(f"{path} is not valid: {error}") from error
    if scheme and not info.is_native:
        raise StartupError(
            f"model_type {kind!r} runs on transformers' modules, and so only unquantized"
        )
    if embedding and not info.is_native:
        raise StartupError(f"embeddings are not supported for model_type {kind!r}")
    info = image_model.describe(hf, info) if image_model else info
    eos = raw.get("eos_token_id") or getattr(text, "eos_token_id", None)
    return replace(
        info,
        # A model that embeds may lack a head, and never uses one.
        tied_embeddings=bool(embedding or raw.get("tie_word_embeddings", info.tied_embeddings)),
        embedding=embedding,
        dtype=str(hf.dtype or text.dtype or info.dtype).removeprefix("torch."),
        eos_tokens=_eos_tokens(folder, eos, info.vocab_size),
        scheme=scheme,
    )


def _overridden(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    for name, value in overrides.items():
        # These are two names for one field, and the older would replace the newer whole.
        if name in ("rope_scaling", "rope_parameters"):
            name = "rope_parameters" if raw.get("rope_parameters") else "rope_scaling"
        is_merged = isinstance(value, dict) and isinstance(raw.get(name), dict)
        raw[name] = _overridden(raw[name], value) if is_merged else value
    return raw


def _check_kind(kind: object, architectures: Sequence[str]) -> bool:
    """Returns whether it is a decoder that was saved without a head."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES as HEADLESS

    if isinstance(kind, str) and kind in MASKED and CAUSAL.get(kind) not in architectures:
        raise StartupError(
            f"model_type {kind!r} is an encoder, and is not supported: only decoders can share a "
            "prefix, such as Qwen3-Embedding or e5-mistral for embeddings"
        )
    is_nested = kind in (*SERVED_AS_TEXT, *IMAGE_MODELS)
    if not is_nested and (not isinstance(kind, str) or kind not in CAUSAL):
        raise StartupError(
            f"model_type {kind!r} is not supported: it has no implementation here, transformers "
            "has no decoder of that name, and remote code is never loaded"
        )
    if HEADLESS.get(str(kind)) in architectures:
        return True
    for each in () if is_nested else architectures:
        # Another head, such as a classifier's, would be served as if it predicted tokens.
        if (
            not each.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
            and each != CAUSAL[str(kind)]
        ):
            raise StartupError(
                f"architecture {each!r} is not supported, since it generates no text"
            )
    return False


def _quantization(folder: Path, raw: dict[str, Any]) -> QuantizationConfig | None:
    """Takes it out of `raw`, since transformers would import the library that it names."""
    nested = raw.get("text_config")
    inner = nested.pop("quantization_config", None) if isinstance(nested, dict) else None
    given = raw.pop("quantization_config", None) or inner
    if (path := folder / "hf_quant_config.json").exists():  # ModelOpt's own, which says the most
        own = read_json(path).get("quantization")
        given = own if isinstance(own, dict) and own.get("quant_algo") else given
    return read_scheme(given) if given else None


def build_model(loader: Loader) -> Model:
    model: Model = resolve_name(loader.config.model_class)(loader)
    return model


def _eos_tokens(folder: Path, eos: int | list[int] | None, vocab_size: int) -> tuple[int, ...]:
    if (path := folder / "generation_config.json").exists():
        generation_eos = read_json(path).get("eos_token_id")
        eos = eos if generation_eos is None else generation_eos
    tokens = [eos] if isinstance(eos, int) else eos or []
    return tuple(token for token in tokens if 0 <= token < vocab_size)

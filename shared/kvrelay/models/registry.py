"""Finds the family that a checkpoint belongs to."""

from __future__ import annotations

from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from kvrelay.config.model import ModelInfo, read_json
from kvrelay.config.quantization import read_scheme, require
from kvrelay.errors import StartupError
from kvrelay.models.base import CausalLM, Model
from kvrelay.models.granite import GraniteForCausalLM, GraniteMoeForCausalLM
from kvrelay.models.idefics3 import Idefics3ForConditionalGeneration
from kvrelay.models.llama import LlamaForCausalLM
from kvrelay.models.mistral import MistralForCausalLM
from kvrelay.models.mixtral import MixtralForCausalLM
from kvrelay.models.qwen2 import Qwen2ForCausalLM
from kvrelay.models.qwen3 import Qwen3ForCausalLM
from kvrelay.models.qwen3_moe import Qwen3MoeForCausalLM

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
}
IMAGE_MODELS = {"idefics3": Idefics3ForConditionalGeneration}


def read_model_info(folder: Path) -> ModelInfo:
    """Raises StartupError, naming the feature, for a model that would not be run exactly."""
    if not (path := folder / "config.json").exists():
        raise StartupError(
            f"{folder} has no config.json; MODEL must be in transformers' format, "
            "and not GGUF or an adapter"
        )
    from transformers import AutoConfig  # it takes seconds, and `serve`'s workers never need it

    raw, known = read_json(path), TEXT_MODELS | IMAGE_MODELS
    for architecture in raw.get("architectures") or ():
        require("architecture", architecture, tuple(each.__name__ for each in known.values()))
    require("model_type", raw.get("model_type"), tuple(known))
    quantization = raw.pop("quantization_config", None)
    scheme = read_scheme(quantization) if quantization else None
    try:
        # transformers knows each family's defaults, and the older spellings of its fields.
        hf = AutoConfig.for_model(**raw)
    except Exception as error:
        raise StartupError(f"{path} is not valid: {error}") from error

    image_model = IMAGE_MODELS.get(hf.model_type)
    text = hf.text_config if image_model else hf
    require("language model", text.model_type, tuple(TEXT_MODELS))
    try:
        info = TEXT_MODELS[text.model_type].describe(text)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not valid: {error}") from error
    return replace(
        image_model.describe(hf, info) if image_model else info,
        dtype=str(hf.dtype or text.dtype or info.dtype).removeprefix("torch."),
        eos_tokens=_eos_tokens(folder, text.eos_token_id, info.vocab_size),
        scheme=scheme,
    )


def build_model(loader: Loader) -> Model:
    model: Model = resolve_name(loader.config.model_class)(loader)
    return model


def _eos_tokens(folder: Path, eos: int | list[int] | None, vocab_size: int) -> tuple[int, ...]:
    if (path := folder / "generation_config.json").exists():
        generation_eos = read_json(path).get("eos_token_id")
        eos = eos if generation_eos is None else generation_eos
    tokens = [eos] if isinstance(eos, int) else eos or []
    return tuple(token for token in tokens if 0 <= token < vocab_size)

"""Idefics3 and SmolVLM: a language model of another family, behind the tower in `vision`."""

from typing import Any

from msgspec.structs import replace

from kvrelay.config.model import ModelInfo


class Idefics3ForConditionalGeneration:
    @staticmethod
    def describe(hf: Any, language_model: ModelInfo) -> ModelInfo:
        return replace(
            language_model,
            prefix="model.text_model",
            image_token=hf.image_token_id,
            tied_embeddings=hf.tie_word_embeddings,
        )

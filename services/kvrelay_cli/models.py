"""From MODEL to a folder and a checked config."""

import logging

from msgspec.structs import replace

from kvrelay.engine.spec import DraftSpec
from kvrelay.errors import StartupError
from kvrelay.models.config import ModelConfig, read_config
from kvrelay.models.files import fetch_model
from kvrelay.options import DecodeOptions

logger = logging.getLogger(__name__)


def prepare_model(
    model: str, max_model_len: int | None, *, with_weights: bool
) -> tuple[str, ModelConfig]:
    """The config comes first, so that an unsupported model costs no download of weights."""
    folder = fetch_model(model, with_weights=False)
    logger.info("reading the config")
    config = read_config(folder)
    if (length := max_model_len or config.context_length) > config.context_length:
        raise StartupError(
            f"--max-model-len {length} is more than the model's {config.context_length} positions"
        )
    if with_weights:
        folder = fetch_model(model, with_weights=True)
    return str(folder), replace(config, context_length=length)


def prepare_draft(
    options: DecodeOptions, target: ModelConfig, *, with_weights: bool
) -> DraftSpec | None:
    if options.speculative_tokens and not options.speculative:
        raise StartupError("--speculative-tokens needs --speculative")
    if not options.speculative or options.speculative == "ngram":
        return None
    try:
        folder, config = prepare_model(options.speculative, None, with_weights=with_weights)
    except StartupError as error:
        raise StartupError(f"--speculative takes ngram or a model: {error}") from error
    length = min(config.context_length, target.context_length)
    return DraftSpec(folder, replace(config, context_length=length))

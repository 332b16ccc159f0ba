"""From MODEL to a folder and a checked config."""

import logging

from msgspec.structs import replace

from kvrelay.errors import StartupError
from kvrelay.models.config import ModelConfig, read_config
from kvrelay.models.files import fetch_model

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

"""Turns MODEL, a folder or a Hugging Face name, into a local folder."""

import logging
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from kvrelay.errors import StartupError

logger = logging.getLogger(__name__)

_METADATA = ["*.json", "*.jinja", "merges.txt", "tokenizer*.model"]
# Not "*.safetensors": Mistral's repositories also hold a second, consolidated copy.
_WEIGHTS = ["model*.safetensors"]


def fetch_model(model: str, *, with_weights: bool) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    what, patterns = ("weights", _METADATA + _WEIGHTS) if with_weights else ("config", _METADATA)
    logger.info("downloading the %s of %s, if not cached", what, model)
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except GatedRepoError as error:
        raise StartupError(
            f"{model} is gated: accept its terms on huggingface.co, then set HF_TOKEN"
        ) from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise StartupError(
            f"{model!r} is neither a folder nor a model on huggingface.co; "
            "check the name, and set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # the hub client passes its HTTP library's own errors on
        cause = str(error).partition("\n")[0]
        raise StartupError(
            f"could not download {model}; check the name and the network: {cause}"
        ) from error

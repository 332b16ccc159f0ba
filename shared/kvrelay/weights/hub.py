"""Turns MODEL, a folder or a Hugging Face name, into a local folder."""

import logging
from functools import partial
from pathlib import Path

from kvrelay.errors import StartupError

logger = logging.getLogger(__name__)

_METADATA = ["*.json", "*.jinja", "merges.txt", "tokenizer*.model"]
# Offline, the cache need hold only those of these that the repository has.
_NEEDED_METADATA = ["config.json", "generation_config.json", "tokenizer.json", "chat_template.*"]
_NEEDED_METADATA += ["tokenizer_config.json", "*processor_config.json", "modules.json"]
# Not "*.safetensors": Mistral's repositories also hold a second, consolidated copy.
_WEIGHTS = ["model*.safetensors", "mtp*.safetensors", "model.safetensors.index.json"]
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]


def is_folder(model: str) -> bool:
    return Path(model).expanduser().is_dir()


def commit_of(model: str, folder: str | Path) -> str | None:
    """Returns the hub's commit, given the folder from `fetch_model`."""
    return None if is_folder(model) else Path(folder).name


def fetch_model(model: str, *, with_weights: bool, revision: str | None = None) -> Path:
    if is_folder(model):
        return Path(model).expanduser().resolve()
    what, weights = ("weights", _WEIGHTS) if with_weights else ("config", [])
    return _download(model, revision, what, _METADATA + weights, _NEEDED_METADATA + weights)


def fetch_adapter(adapter: str) -> Path:
    if is_folder(adapter):
        return Path(adapter).expanduser().resolve()
    return _download(adapter, None, "adapter", ADAPTER_FILES, ADAPTER_FILES)


def _download(
    model: str, revision: str | None, what: str, wanted: list[str], needed: list[str]
) -> Path:
    # Every process imports this module, and few download. The hub's client is slow to import.
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import (
        GatedRepoError,
        HFValidationError,
        LocalEntryNotFoundError,
        RepositoryNotFoundError,
        RevisionNotFoundError,
    )

    # sentence-transformers numbers its subfolders. Any others hold copies in other formats.
    download = partial(snapshot_download, model, revision=revision, ignore_patterns=["[!0-9]*/*"])
    logger.info("downloading the %s of %s, if not cached", what, model)
    try:
        try:
            return Path(download(allow_patterns=wanted))
        except LocalEntryNotFoundError:  # the hub is out of reach, and some file is not cached
            return Path(download(allow_patterns=needed))
    except RevisionNotFoundError as error:
        raise StartupError(
            f"--revision: {model} has no branch, tag or commit {revision!r}"
        ) from error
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

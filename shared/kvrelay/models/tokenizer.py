"""A model's tokenizer, as transformers completes it from all of the folder's files."""

from pathlib import Path
from typing import Any

from kvrelay.errors import StartupError
from kvrelay.models.config import ModelConfig


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer  # seconds to import, and prefill has no use for it

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except Exception as error:
        raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from error
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise StartupError(f"{folder} has no tokenizer; tokenizer.json is needed")
    backend.no_truncation()
    backend.no_padding()
    return tokenizer


def end_tokens(config: ModelConfig, tokenizers_eos: int | None) -> frozenset[int]:
    """A chat model's end of turn is sometimes known only to its tokenizer."""
    ends = {*config.eos_tokens, tokenizers_eos}
    return frozenset(id for id in ends if id is not None and id < config.vocab_size)

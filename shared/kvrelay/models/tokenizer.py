"""A model's tokenizer and processor, as transformers completes them from the folder's files."""

import os
import sys
from collections import ChainMap
from pathlib import Path
from typing import Any

from msgspec import Struct

from kvrelay.errors import StartupError
from kvrelay.models.config import ModelConfig


class TokenizerInfo(Struct, frozen=True):
    """What a decode worker needs of a tokenizer. Given this, it need not import transformers."""

    json: str
    eos_token: int | None


def import_transformers_without_torch() -> None:
    """Saves seconds and 200 MB in a process that needs only configs and tokenizers.

    transformers looks for torch once, so this process can never build one of its models afterwards.
    """
    if "torch" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it would miss torch aloud
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers import AutoConfig, AutoTokenizer  # noqa: F401
    finally:
        del sys.modules["torch"]


def read_tokenizer_info(folder: Path) -> TokenizerInfo:
    tokenizer = load_tokenizer(folder)
    return TokenizerInfo(tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id)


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


def load_processor(folder: Path) -> Any:
    """What cuts an image into tiles and lays out its tokens, for a model that takes images."""
    # Always on Pillow: torchvision resizes differently, and pixels are part of pages' names. By
    # module and not by AutoProcessor, since transformers 5.17 takes that class to need torchvision.
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
    from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

    tokenizer = load_tokenizer(folder)
    try:
        cutter = Idefics3ImageProcessorPil.from_pretrained(folder)
        saved = ChainMap(*Idefics3Processor.get_processor_dict(folder))
        settings = {key: saved[key] for key in ("image_seq_len", "chat_template") if key in saved}
        return Idefics3Processor(cutter, tokenizer, **settings)
    except Exception as error:
        raise StartupError(f"cannot load the image processor in {folder}: {error}") from error


def end_tokens(config: ModelConfig, tokenizers_eos: int | None) -> frozenset[int]:
    """A chat model's end of turn is sometimes known only to its tokenizer."""
    ends = {*config.eos_tokens, tokenizers_eos}
    return frozenset(id for id in ends if id is not None and id < config.vocab_size)

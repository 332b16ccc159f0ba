"""A model's tokenizer and processor, as transformers reads them from its folder."""

import os
import sys
from collections import ChainMap
from pathlib import Path
from typing import Any

from msgspec import Struct

from kvrelay.config.model import ModelInfo
from kvrelay.errors import StartupError


class TokenizerInfo(Struct, frozen=True):
    """It is all that a grammar, and so a decode worker, needs to know of a model's tokenizer."""

    tokenizer_json: str
    width: int  # of the logits, which may have more columns than the tokenizer has tokens
    eos_tokens: list[int]

    @classmethod
    def of(cls, tokenizer: Any, config: ModelInfo) -> "TokenizerInfo":
        """`tokenizer` is from `load_tokenizer`."""
        ends = end_tokens(config, tokenizer.eos_token_id)
        return cls(tokenizer.backend_tokenizer.to_str(), config.vocab_size, sorted(ends))


def import_transformers_without_torch() -> None:
    """Saves seconds and 200 MB in a process that needs only configs and tokenizers.

    transformers looks for torch once, so this process can never build one of its models afterwards.
    """
    if "torch" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it would miss torch aloud
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers import PreTrainedTokenizerFast  # noqa: F401
    finally:
        del sys.modules["torch"]


def load_tokenizer(folder: Path) -> Any:
    """Returns transformers' tokenizer, which encodes with tokenizer.json as it is written.

    AutoTokenizer would rebuild that file's rules from a class's own, which for some checkpoints
    gives other tokens than the model was trained on. It serves only a folder without the file.
    """
    import transformers  # it takes over a second, and prefill has no use for it

    # For tekken.json, AutoTokenizer would choose mistral_common's class if that is installed.
    has_json = any(Path(folder, name).exists() for name in ("tokenizer.json", "tekken.json"))
    kind: Any = transformers.PreTrainedTokenizerFast if has_json else transformers.AutoTokenizer
    try:
        tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except Exception as error:
        raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from error
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise StartupError(f"{folder} has no tokenizer; tokenizer.json is needed")
    backend.no_truncation()
    backend.no_padding()
    return tokenizer


def load_processor(folder: Path) -> Any:
    """Returns transformers' processor, which cuts an image into tiles and lays out its tokens."""
    # Always on Pillow: torchvision resizes differently, and pixels are part of pages' hashes. By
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


def end_tokens(config: ModelInfo, tokenizers_eos: int | None) -> frozenset[int]:
    """A chat model's end of turn is sometimes known only to its tokenizer."""
    ends = {*config.eos_tokens, tokenizers_eos}
    return frozenset(id for id in ends if id is not None and id < config.vocab_size)

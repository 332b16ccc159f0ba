"""Reads from sentence-transformers' files how a model's hidden states become an embedding."""

from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct

from kvrelay.config.model import EmbeddingConfig, read_json
from kvrelay.config.quantization import require
from kvrelay.errors import StartupError
from kvrelay.protocol.messages import Pooling


class _Module(Struct):
    path: str
    type: str


def read_embedding_config(folder: Path) -> EmbeddingConfig | None:
    if not (path := folder / "modules.json").exists():
        return None
    try:
        modules = msgspec.json.decode(path.read_text("utf-8-sig"), type=list[_Module])
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    paths = {each.type.rpartition(".")[2]: each.path for each in modules}
    for kind in paths:
        require("sentence-transformers module", kind, ("Transformer", "Pooling", "Normalize"))
    if "Pooling" not in paths:
        raise StartupError(f"{path} has no Pooling module")
    pooling = read_json(folder / paths["Pooling"] / "config.json")
    # Older releases write a switch for each mode.
    switches = (k for k, is_on in pooling.items() if k.startswith("pooling_mode_") and is_on)
    older = [each.removeprefix("pooling_mode_").removesuffix("_tokens") for each in switches]
    modes = pooling.get("pooling_mode") or older
    mode: Any = modes if isinstance(modes, str) else " and ".join(map(str, modes))
    require("pooling mode", mode, get_args(Pooling))

    path = folder / "config_sentence_transformers.json"
    settings = read_json(path) if path.exists() else {}
    prompt = str((settings.get("prompts") or {}).get(settings.get("default_prompt_name"), ""))
    if prompt and mode != "lasttoken":
        require("include_prompt", pooling.get("include_prompt", True), (True,))
    return EmbeddingConfig(mode, "Normalize" in paths, prompt)

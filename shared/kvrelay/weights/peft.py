"""Finds and reads the folders that PEFT saves. It imports no torch, since the gateway uses it."""

import re
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.config.model import read_json
from kvrelay.errors import StartupError
from kvrelay.options import ClusterOptions
from kvrelay.protocol.messages import Adapter
from kvrelay.weights.hub import ADAPTER_FILES, fetch_adapter

# Each of these fields of adapter_config.json, if it is set, asks for more than two small matrices.
UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole new layers, such as embeddings",
    "trainable_token_indices": "new embeddings",
    "target_parameters": "adapters on experts",
    "lora_bias": "biases",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
}
# These initializations change the base's weights, so the adapter alone is not the fine-tune.
CHANGING_THE_BASE = "pissa", "olora", "corda", "astra", "loftq", "lora_ga"


class LoraConfig(Struct):
    lora_alpha: float
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = None

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(alphas, self.lora_alpha) / float(rank**0.5 if self.use_rslora else rank)


class AdapterFiles(NamedTuple):
    config: LoraConfig
    safetensors: bytes
    digest: str


def fetch_adapters(options: ClusterOptions) -> ClusterOptions:
    """Checks the flags, and puts a local folder in place of each adapter."""
    if options.lora_dir and not Path(options.lora_dir).expanduser().is_dir():
        raise StartupError(f"--lora-dir {options.lora_dir} is not a folder")
    folders: dict[str, Path] = {}
    for name, _, source in (each.partition("=") for each in options.lora_modules):
        if name in folders:
            raise StartupError(f"--lora-modules has two adapters named {name}")
        folders[name] = fetch_adapter(source)
    return replace(options, lora_modules=tuple(f"{name}={x}" for name, x in folders.items()))


class AdapterSource:
    """It reads only what the operator has named. Its methods raise StartupError."""

    def __init__(self, options: ClusterOptions) -> None:
        pairs = (each.split("=", 1) for each in options.lora_modules)
        self._folders = {name: Path(folder) for name, folder in pairs}
        self._root = Path(options.lora_dir).expanduser().resolve() if options.lora_dir else None

    def given(self) -> list[Adapter]:
        return [self.identify(name) for name in self._folders]

    def identify(self, name: str, path: str | None = None) -> Adapter:
        return Adapter(name, self._read(name, path).digest, path)

    def read(self, adapter: Adapter) -> AdapterFiles:
        files = self._read(adapter.name, adapter.path)
        if files.digest != adapter.digest:
            raise StartupError(
                f"adapter {adapter.name}: its files here are not those that the gateway read; "
                "if they have changed, load it again"
            )
        return files

    def _read(self, name: str, path: str | None) -> AdapterFiles:
        try:
            config_file, weights_file = self._locate(name, path)
            config, weights = _read_config(config_file), weights_file.read_bytes()
        except FileNotFoundError as error:
            problem = f"it has no {ADAPTER_FILES[1]}, and only safetensors are loaded"
            raise StartupError(f"adapter {name}: {problem}") from error
        except (OSError, ValueError, RuntimeError, StartupError) as error:  # a link may loop
            raise StartupError(f"adapter {name}: {error}") from error
        digest = sha256(msgspec.json.encode(config) + sha256(weights).digest()).hexdigest()
        return AdapterFiles(config, weights, digest)

    def _locate(self, name: str, path: str | None) -> list[Path]:
        if path is None:
            if name not in self._folders:
                raise StartupError("this worker's --lora-modules lacks it")
            return [self._folders[name] / each for each in ADAPTER_FILES]
        if not self._root:
            raise StartupError("this worker has no --lora-dir")
        files = [(self._root / path / each).resolve() for each in ADAPTER_FILES]
        if not all(each.is_relative_to(self._root) for each in files):
            raise StartupError("its files must lie under --lora-dir")
        return files


def _read_config(path: Path) -> LoraConfig:
    raw = read_json(path)
    if (kind := raw.get("peft_type")) != "LORA":
        raise StartupError(f"peft_type {kind!r} is not supported; only LORA is")
    for field, what in UNSUPPORTED.items():
        if raw.get(field):
            raise StartupError(f"{field} ({what}) is not supported; merge it into the weights")
    if (start := str(raw.get("init_lora_weights"))).startswith(CHANGING_THE_BASE):
        raise StartupError(
            f"init_lora_weights {start!r} changes the base's weights; have PEFT convert it to LoRA"
        )
    try:
        config = msgspec.convert(raw, LoraConfig)
        config.scale("", 1)  # compiles the patterns
    except (msgspec.ValidationError, re.error) as error:
        raise StartupError(f"{path.name} is not valid: {error}") from error
    return config

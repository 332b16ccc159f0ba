"""From MODEL to a folder and a checked config."""

import logging
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from kvrelay.config.model import ModelInfo, read_json
from kvrelay.config.worker import DraftSpec, WorkerSpec
from kvrelay.errors import StartupError
from kvrelay.models.registry import read_model_info
from kvrelay.options import (
    BY_DEVICE,
    GPU_PAGE_SIZE,
    ClusterOptions,
    DecodeOptions,
    EngineOptions,
    ModelImpl,
)
from kvrelay.protocol.messages import Role
from kvrelay.weights.hub import commit_of, fetch_model, is_folder
from kvrelay_cli.launcher.gpu_assignment import visible_gpus
from kvrelay_cli.launcher.memory_check import plan_memory

logger = logging.getLogger(__name__)

ONE_DECODE_WORKER = ClusterOptions(prefill=0)


def prepare_model(
    model: str,
    max_model_len: int | None,
    *,
    with_weights: bool,
    revision: str | None = None,
    hf_overrides: str | None = None,
    model_impl: ModelImpl = "auto",
) -> tuple[str, ModelInfo]:
    """The config comes first, so that an unsupported model costs no download of weights."""
    if revision and is_folder(model):
        logger.info("--revision is not needed: %s is a folder", model)
    folder = fetch_model(model, with_weights=False, revision=revision)
    logger.info("reading the config")
    config = read_model_info(folder, _overrides(hf_overrides), model_impl)
    if (length := max_model_len or config.context_length) > config.context_length:
        raise StartupError(
            f"--max-model-len {length} is more than the model's {config.context_length} positions"
        )
    if with_weights:
        folder = fetch_model(model, with_weights=True, revision=commit_of(model, folder))
    return str(folder), replace(config, context_length=length)


def _overrides(text: str | None) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise StartupError(f"--hf-overrides must be a JSON object: {error}") from error


def prepare_draft(
    options: DecodeOptions, target: ModelInfo, *, with_weights: bool
) -> DraftSpec | None:
    if options.speculative_tokens and not options.speculative:
        raise StartupError("--speculative-tokens needs --speculative")
    if not options.speculative or options.speculative in ("ngram", "mtp"):
        return None
    try:
        folder, config = prepare_model(options.speculative, None, with_weights=with_weights)
    except StartupError as error:
        raise StartupError(f"--speculative takes ngram, mtp or a model: {error}") from error
    length = min(config.context_length, target.context_length)
    return DraftSpec(folder, replace(config, context_length=length, image_token=None))


def has_chat_template(folder: Path) -> bool:
    """Looks wherever transformers does, without the seconds that it takes to load."""
    if any(folder.glob("chat_template.j*")):
        return True
    config = folder / "tokenizer_config.json"
    return config.exists() and bool(read_json(config).get("chat_template"))


def describe_worker(
    role: Role,
    model: str,
    max_model_len: int | None,
    engine: EngineOptions,
    decode: DecodeOptions,
    cluster: ClusterOptions,
) -> WorkerSpec:
    """Reads the configs, and downloads no weights."""
    if (engine.max_loras or engine.max_lora_rank) and not cluster.has_adapters:
        raise StartupError("--max-loras and --max-lora-rank need --lora-modules or --lora-dir")
    revision = cluster.revision
    folder, config = prepare_model(
        model,
        max_model_len,
        with_weights=False,
        revision=revision,
        hf_overrides=cluster.hf_overrides,
        model_impl=cluster.model_impl,
    )
    if engine.page_size == BY_DEVICE:
        page_size = GPU_PAGE_SIZE if visible_gpus(engine) else EngineOptions().page_size
        engine = replace(engine, page_size=page_size)
    if decode.speculative == "mtp":
        config = config.with_mtp(engine.page_size)
    draft = prepare_draft(decode, config, with_weights=False)
    return WorkerSpec(
        role=role,
        folder=folder,
        model=config,
        options=engine,
        decode=decode,
        draft=draft,
        cluster=cluster,
    )


def prepare_worker(
    role: Role,
    model: str,
    max_model_len: int | None,
    engine: EngineOptions,
    decode: DecodeOptions,
    cluster: ClusterOptions = ONE_DECODE_WORKER,
) -> WorkerSpec:
    """Downloads the weights if `cluster`'s workers fit on this host."""
    spec = describe_worker(role, model, max_model_len, engine, decode, cluster)
    plan_memory(spec)
    if engine.load_format == "dummy":
        return spec
    draft = prepare_draft(decode, spec.model, with_weights=True)
    folder = fetch_model(model, with_weights=True, revision=commit_of(model, spec.folder))
    return replace(spec, folder=str(folder), draft=draft)

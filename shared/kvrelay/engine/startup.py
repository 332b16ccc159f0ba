"""From options to a warm model runner."""

import logging
import os
from pathlib import Path

import torch

from kvrelay.engine import memory
from kvrelay.engine.graphs import cuda_capture
from kvrelay.engine.images import KEPT_BYTES
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.spec import WorkerSpec
from kvrelay.errors import StartupError
from kvrelay.models.decoder import Decoder
from kvrelay.models.storage import Storage
from kvrelay.models.vision import VisionTower
from kvrelay.models.weights import Checkpoint, RandomWeights, Weights
from kvrelay.protocol.messages import Capacity, Fingerprint
from kvrelay.transfer.exporter import window_bytes
from kvrelay_kernels import Backend, load_kernels

logger = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def start_runner(spec: WorkerSpec, pool_tokens: int | None = None) -> ModelRunner:
    """`pool_tokens` is for a pool whose memory has been set aside already."""
    try:
        return _start_runner(spec, pool_tokens)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "the GPU ran out of memory; if something else is using it, lower "
            "--gpu-memory-fraction, and if the weights fit only once, use --prefill 0"
        ) from error


def _start_runner(spec: WorkerSpec, pool_tokens: int | None) -> ModelRunner:
    options = spec.options
    device, dtype_name, backend = _choose_hardware(spec)
    logger.info("loading weights: %s on %s, %s kernels", dtype_name, device, backend)
    weights: Weights = (
        RandomWeights(device, DTYPES[dtype_name])
        if options.load_format == "dummy"
        else Checkpoint(Path(spec.folder), device, DTYPES[dtype_name])
    )
    storage = Storage(options.quantization, options.packed_scales)
    model = Decoder(spec.model, weights, load_kernels(backend), storage=storage)
    takes_images = spec.model.image_token is not None
    tower = VisionTower(Path(spec.folder), weights, storage) if takes_images else None
    identity = " as ".join(filter(None, (weights.identity()[:16], options.quantization)))
    fingerprint = Fingerprint(identity, dtype_name, options.page_size, spec.model.digest())

    capacity = _capacity(spec, model, tower, pool_tokens)
    runner = ModelRunner(model, fingerprint, capacity, kv_only=spec.role == "prefill", tower=tower)
    tokens, gib = runner.capacity.pages * runner.page_size, runner.pool.nbytes / memory.GIB
    logger.info("warming up, with a KV pool of %s tokens (%.2f GiB)", f"{tokens:,}", gib)
    runner.warm_up()
    if device.type == "cuda" and backend == "triton" and options.cuda_graphs:
        logger.info("capturing CUDA graphs")
        runner.capture_graphs(cuda_capture())
    return runner


def _choose_hardware(spec: WorkerSpec) -> tuple[torch.device, str, Backend]:
    options = spec.options
    has_gpu = torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        raise StartupError(f"--device cuda: torch {torch.__version__} finds no GPU")
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    on_gpu = options.device == "cuda" or (
        options.device == "auto" and has_gpu and not is_interpreted
    )

    dtype: str = options.dtype
    if dtype == "auto":
        dtype = spec.model.dtype if on_gpu else "float32"
    if dtype not in DTYPES:
        raise StartupError(f"the checkpoint's dtype {dtype} is not supported; pass --dtype")

    backend = options.kernels
    if backend == "auto":
        backend = "triton" if on_gpu else "torch"
    if backend == "triton" and on_gpu == is_interpreted:
        raise StartupError(
            "Triton kernels need either a GPU, or --device cpu and TRITON_INTERPRET=1"
        )
    if backend == "triton" and is_interpreted and dtype == "bfloat16":
        raise StartupError("Triton's interpreter multiplies bfloat16 wrongly; use --dtype float32")
    return torch.device("cuda" if on_gpu else "cpu"), dtype, backend


def _capacity(
    spec: WorkerSpec, model: Decoder, tower: VisionTower | None, pool_tokens: int | None
) -> Capacity:
    options, config = spec.options, spec.model
    on_gpu, element_bytes = model.embedding.is_cuda, model.embedding.element_size()
    step_tokens = options.max_step_tokens or (2048 if on_gpu else 512)
    sequences = options.max_running_requests or (256 if on_gpu else 64)
    token_bytes = config.kv_elements_per_token * element_bytes

    if pool_tokens:
        tokens = pool_tokens
    elif on_gpu:
        torch.cuda.empty_cache()  # loading leaves the parts of fused matrices behind
        budget = int(torch.cuda.mem_get_info()[1] * options.gpu_memory_fraction)
        worker_bytes = (
            torch.cuda.memory_reserved()
            + memory.step_bytes(config, element_bytes, step_tokens, sequences)
            + window_bytes(token_bytes * options.page_size, step_tokens // options.page_size)
            + (tower.step_bytes(step_tokens) + KEPT_BYTES if tower else 0)
            # Prefill counts it too, so that all workers on a card come to the same pools.
            + (memory.draft_bytes(spec.draft.model, element_bytes) if spec.draft else 0)
        )
        tokens = memory.gpu_pool_tokens(
            budget, worker_bytes, spec.gpu_share, token_bytes, options.max_total_tokens
        )
    else:
        tokens = options.max_total_tokens or memory.cpu_pool_tokens(token_bytes)
    if tokens < options.page_size:
        raise StartupError(f"a pool of {tokens} tokens holds no page; raise --max-total-tokens")
    return Capacity(
        tokens // options.page_size,
        sequences,
        step_tokens,
        options.local_prefill_tokens,
        memory.host_pages(options.host_cache_gb, token_bytes * options.page_size),
        config.context_length,
    )

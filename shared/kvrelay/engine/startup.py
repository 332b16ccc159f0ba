"""From options to a warm model runner."""

import logging
from functools import partial

import torch

from kvrelay.engine import memory
from kvrelay.engine.graphs import cuda_capture
from kvrelay.engine.images import KEPT_BYTES
from kvrelay.engine.loading import DTYPES, LoadedModel, choose_hardware, load_model
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.spec import WorkerSpec
from kvrelay.errors import StartupError
from kvrelay.models.shard import WHOLE, Shard, width
from kvrelay.parallel.followers import Followers
from kvrelay.parallel.leader import LeadRunner
from kvrelay.protocol.messages import Capacity, Fingerprint
from kvrelay.transfer.exporter import outbox_bytes, window_bytes

__all__ = ["DTYPES", "start_runner"]

logger = logging.getLogger(__name__)


def start_runner(spec: WorkerSpec, pool_tokens: int | None = None) -> ModelRunner:
    """`pool_tokens` is for a pool whose memory has been set aside already."""
    try:
        return _start_runner(spec, pool_tokens)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(
            "out of memory; if something else is using the GPU, lower --gpu-memory-fraction, and "
            "if the model is too large, try --quantization or --tensor-parallel-size"
        ) from error


def _start_runner(spec: WorkerSpec, pool_tokens: int | None) -> ModelRunner:
    options, ranks = spec.options, spec.options.tensor_parallel_size
    device, dtype, backend = hardware = choose_hardware(spec)
    Shard(0, ranks).kv_heads(spec.model)  # refuses a size before any process starts
    logger.info("loading weights: %s on %s, %s kernels", dtype, device, backend)
    followers = Followers(spec, device) if ranks > 1 else None
    model = load_model(spec, hardware, followers.shard if followers else WHOLE)

    config, page_size = spec.model.digest(), options.page_size
    fingerprint = Fingerprint(model.identity, dtype, page_size, config, options.kv_cache_dtype)
    capacity, kv_only = _capacity(spec, model, pool_tokens), spec.role == "prefill"
    make_runner = partial(LeadRunner, followers) if followers else ModelRunner
    runner = make_runner(model.decoder, fingerprint, capacity, kv_only=kv_only, tower=model.tower)
    tokens, gib = capacity.pages * page_size, capacity.pages * runner.page_bytes / memory.GIB
    held = model.decoder.weight_bytes / memory.GIB
    logger.info(
        "warming up, with %.2f GiB of weights and a KV pool of %s tokens (%.2f GiB)",
        *(held, f"{tokens:,}", gib),
    )
    runner.warm_up()
    if device.type == "cuda" and backend == "triton" and options.cuda_graphs:
        logger.info("capturing CUDA graphs")
        runner.capture_graphs(cuda_capture())
    return runner


def _capacity(spec: WorkerSpec, model: LoadedModel, pool_tokens: int | None) -> Capacity:
    options, config, on_gpu = spec.options, spec.model, model.decoder.device.type == "cuda"
    step_tokens = options.max_step_tokens or (2048 if on_gpu else 512)
    sequences = options.max_running_requests or (256 if on_gpu else 64)
    token_bytes = memory.token_bytes(config, options, model.decoder.dtype.itemsize)

    if pool_tokens:
        tokens = pool_tokens
    elif on_gpu:
        tokens = _gpu_pool_tokens(spec, model, token_bytes, step_tokens, sequences)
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


def _gpu_pool_tokens(
    spec: WorkerSpec, model: LoadedModel, token_bytes: int, step_tokens: int, sequences: int
) -> int:
    """By rank 0's card, since no other rank holds more."""
    options, config = spec.options, spec.model
    element_bytes = model.decoder.dtype.itemsize
    transfer = token_bytes * options.page_size, step_tokens // options.page_size
    torch.cuda.empty_cache()  # loading leaves the parts of fused matrices behind
    worker_bytes = (
        torch.cuda.memory_reserved()
        + memory.step_bytes(config, element_bytes, step_tokens, sequences)
        + window_bytes(*transfer)
        + (outbox_bytes(*transfer) if spec.uses_outbox else 0)
        + (model.tower.step_bytes(step_tokens) + KEPT_BYTES if model.tower else 0)
        # Prefill counts it too, so that all workers on a card come to the same pools.
        + (memory.draft_bytes(spec.draft.model, element_bytes) if spec.draft else 0)
    )
    return memory.gpu_pool_tokens(
        int(torch.cuda.mem_get_info()[1] * options.gpu_memory_fraction),
        worker_bytes,
        spec.gpu_share,
        token_bytes * width(model.decoder.shard.kv_heads(config)) // config.num_kv_heads,
        options.max_total_tokens,
        model.shared_bytes,
    )

"""From options to a warm model runner."""

import logging
from contextlib import suppress
from functools import partial

import torch

from kvrelay.engine import memory
from kvrelay.engine.graphs import CaptureError, cuda_capture
from kvrelay.engine.loading import DTYPES, LoadedModel, choose_hardware, load_model
from kvrelay.engine.plan import (
    CPU_LIMITS,
    GPU_LIMITS,
    Loaded,
    WorkerPlan,
    plan_cpu,
    plan_gpu,
    step_limits,
)
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.spec import WorkerSpec
from kvrelay.errors import StartupError, cause_of
from kvrelay.models.shard import WHOLE, Shard
from kvrelay.parallel.followers import Followers
from kvrelay.parallel.leader import LeadRunner
from kvrelay.protocol.messages import Capacity, Fingerprint
from kvrelay_kernels import cpu

__all__ = ["DTYPES", "start_runner"]

logger = logging.getLogger(__name__)


def start_runner(spec: WorkerSpec, pool_tokens: int | None = None) -> ModelRunner:
    """`pool_tokens` is for a pool whose memory has been set aside already."""
    try:
        return _start_runner(spec, pool_tokens)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(
            "out of memory; if something else is using the GPU, lower --gpu-memory-fraction, and "
            "if the model is too large, try --quantization, --tensor-parallel-size or --prefill 0"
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
        _capture_graphs(runner)
    if backend == "cpu" and ranks == 1 and not kv_only:
        with suppress(cpu.NotRecordableError):  # its steps give the same bits, a little later
            runner.capture_cpu_graphs()
    return runner


def _capture_graphs(runner: ModelRunner) -> None:
    logger.info("capturing CUDA graphs")
    # Ranks agree only on a CaptureError. After any other, their collectives would not match.
    recoverable = CaptureError if runner.model.shard.size > 1 else Exception
    try:
        runner.capture_graphs(cuda_capture())
    except recoverable as error:
        logger.warning(
            "small steps will be slower, since capturing CUDA graphs failed: %s; "
            "--no-cuda-graphs silences this",
            cause_of(error),
        )
        runner.warm_up()  # a failure that has broken eager steps too must end the start-up


def _capacity(spec: WorkerSpec, model: LoadedModel, pool_tokens: int | None) -> Capacity:
    options, on_gpu = spec.options, model.decoder.device.type == "cuda"
    if pool_tokens:
        limits = step_limits(spec, GPU_LIMITS[0] if on_gpu else CPU_LIMITS)
        token_bytes = memory.token_bytes(spec.model, options, model.decoder.dtype.itemsize)
        host_pages = memory.host_pages(options.host_cache_gb, token_bytes * options.page_size)
    else:
        plan = _plan_gpu(spec, model) if on_gpu else plan_cpu(spec)
        limits, host_pages, pool_tokens = plan.limits, plan.host_pages, plan.pool_tokens
    return Capacity(
        pool_tokens // options.page_size,
        limits.sequences,
        limits.tokens,
        options.local_prefill_tokens,
        host_pages,
        spec.model.context_length,
    )


def _plan_gpu(spec: WorkerSpec, model: LoadedModel) -> WorkerPlan:
    torch.cuda.empty_cache()  # loading leaves the parts of fused matrices behind
    own_bytes = torch.cuda.memory_reserved()
    if model.tower:  # its size is not in the config that the launcher reads
        own_bytes += model.tower.step_bytes(step_limits(spec, GPU_LIMITS[0]).tokens)
    free_bytes, card_bytes = torch.cuda.mem_get_info()
    return plan_gpu(spec, card_bytes, Loaded(model.shared_bytes, own_bytes, free_bytes))

"""From a worker's spec to a warm runner: the hardware, the model, its pool and its graphs."""

import logging
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from kvrelay.config.worker import WorkerSpec
from kvrelay.engine.graphs import CaptureError, cuda_capture
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.tensor_parallel.driver import TpRunner, TpWorkers
from kvrelay.errors import StartupError, cause_of
from kvrelay.models.base import Model
from kvrelay.models.registry import build_model
from kvrelay.models.vision import VisionTower
from kvrelay.protocol.messages import Capacity, Fingerprint
from kvrelay.sharing.blocks import Blocks, SharedWeights
from kvrelay.sharing.broker import BrokerClient
from kvrelay.sharing.host import copy_to_huge_pages
from kvrelay.weights.checkpoint import Checkpoint, RandomWeights, Weights
from kvrelay.weights.loader import PLAIN, Loader, Storage
from kvrelay.weights.lora import AdapterSlots
from kvrelay.weights.peft import AdapterSource
from kvrelay.weights.shard import WHOLE, Shard
from kvrelay.worker import memory
from kvrelay.worker.memory import (
    CPU_LIMITS,
    GPU_LIMITS,
    Loaded,
    WorkerPlan,
    plan_cpu,
    plan_gpu,
    step_limits,
)
from kvrelay_kernels import Backend, cpu, load_kernels
from kvrelay_kernels.batch import Span

logger = logging.getLogger(__name__)


DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
OLDEST_TRITON_GPU = 8, 0  # older ones have too little shared memory for the kernels' tiles


class Hardware(NamedTuple):
    device: torch.device
    dtype: str
    backend: Backend


class LoadedModel(NamedTuple):
    decoder: Model
    tower: VisionTower | None
    identity: str  # of the weights
    shared_bytes: int  # of them, which other workers on the device read too
    adapters: AdapterSlots | None = None


def choose_hardware(spec: WorkerSpec) -> Hardware:
    options = spec.options
    has_gpu = torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        raise StartupError(
            f"--device cuda: torch {torch.__version__} finds no GPU; check nvidia-smi and that "
            "torch is a CUDA build, or pass --device cpu"
        )
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    on_gpu = options.device == "cuda" or (
        options.device == "auto" and has_gpu and not is_interpreted
    )
    if on_gpu and (ranks := options.tensor_parallel_size) > (gpus := torch.cuda.device_count()):
        raise StartupError(f"--tensor-parallel-size {ranks} needs as many GPUs; {gpus} are visible")

    dtype: str = options.dtype
    if dtype == "auto":
        dtype = spec.model.dtype if on_gpu else "float32"
    if dtype not in DTYPES:
        raise StartupError(f"the checkpoint's dtype {dtype} is not supported; pass --dtype")

    backend = _gpu_backend(options.kernels) if on_gpu else _cpu_backend(options.kernels)
    if backend == "triton" and on_gpu == is_interpreted:
        raise StartupError(
            "Triton kernels need either a GPU, or --device cpu and TRITON_INTERPRET=1"
        )
    if backend == "triton" and is_interpreted and dtype == "bfloat16":
        raise StartupError("Triton's interpreter multiplies bfloat16 wrongly; use --dtype float32")
    return Hardware(torch.device("cuda" if on_gpu else "cpu"), dtype, backend)


def _gpu_backend(asked: Backend | Literal["auto"]) -> Backend:
    if asked == "cpu":
        raise StartupError("--kernels cpu cannot run on a GPU; add --device cpu")
    if asked == "torch":
        return asked
    if (capability := torch.cuda.get_device_capability()) >= OLDEST_TRITON_GPU:
        return "triton"
    cause = "the Triton kernels need sm_80 or later, and this GPU is sm_{}{}".format(*capability)
    if asked == "triton":
        raise StartupError(f"{cause}; leave --kernels out")
    logger.warning("using torch's slower ops, since %s", cause)
    return "torch"


def _cpu_backend(asked: Backend | Literal["auto"]) -> Backend:
    if asked not in ("auto", "cpu"):
        return asked
    try:
        cpu.instructions()
    except cpu.BuildError as error:
        remedy = "install gcc or clang, or set CC"
        if asked == "cpu":
            raise StartupError(f"cannot build the CPU kernels: {error}; {remedy}") from error
        logger.warning("using torch's slower ops: %s; %s", error, remedy)
        return "torch"
    return "cpu"


def load_model(spec: WorkerSpec, hardware: Hardware, shard: Shard = WHOLE) -> LoadedModel:
    options, folder = spec.options, Path(spec.folder)
    device, dtype = hardware.device, DTYPES[hardware.dtype]
    weights: Weights = (
        RandomWeights(device, dtype)
        if options.load_format == "dummy"
        else Checkpoint(folder, device, dtype)
    )
    is_float32_by_default = (hardware.backend, options.dtype) == ("cpu", "auto")
    is_plain = not spec.model.scheme_with(options.quantization)
    if is_float32_by_default and is_plain and "bfloat16" in cpu.instructions() and not shard.rank:
        logger.info(
            "this CPU has bfloat16 instructions, so --dtype bfloat16 should speed up prompts and "
            "batches; its outputs differ a little from float32's"
        )
    blocks = shared_blocks(spec, device)
    shared = blocks and SharedWeights(blocks)
    keep_own = copy_to_huge_pages if hardware.backend == "cpu" else PLAIN.keep
    storage = Storage(
        options.quantization,
        options.packed_scales,
        shared.keep if shared else keep_own,
        scales_kv=options.kv_cache_dtype == "fp8",
    )
    adapters = _adapter_slots(spec, torch.empty(0, device=device, dtype=dtype))
    decoder = build_model(
        Loader(spec.model, weights, storage, load_kernels(hardware.backend), shard, adapters)
    )
    has_tower = spec.model.image_token is not None and shard.rank == 0
    tower = VisionTower(folder, weights, storage) if has_tower else None
    digest = "" if shard.rank else weights.identity()[:16]  # only rank 0 has a fingerprint to give
    identity = " as ".join(filter(None, (digest, options.quantization)))
    return LoadedModel(decoder, tower, identity, shared.nbytes if shared else 0, adapters)


def _adapter_slots(spec: WorkerSpec, like: Tensor) -> AdapterSlots | None:
    if not spec.cluster.has_adapters:
        return None
    has_tower = spec.model.image_token is not None
    return AdapterSlots(AdapterSource(spec.cluster), *spec.adapter_room, like, has_tower=has_tower)


def shared_blocks(spec: WorkerSpec, device: torch.device) -> Blocks | None:
    return Blocks(BrokerClient(spec.keeper), device) if spec.keeper else None


def check_options(spec: WorkerSpec) -> None:
    """Raises StartupError if the model cannot run with them."""
    config, ranks = spec.model, spec.options.tensor_parallel_size
    if (recurrent := config.recurrent_group) and ranks > recurrent.kv_heads:
        raise StartupError(
            f"--tensor-parallel-size {ranks} is more than the {recurrent.kv_heads} key heads of "
            "the recurrent layers"
        )
    for group in range(len(config.cache_groups)):
        Shard(0, ranks).kv_heads(config.of_group(group))
    native_only = {
        "--tensor-parallel-size": ranks > 1,
        "--quantization": spec.options.quantization,
        "LoRA": spec.cluster.has_adapters,
    }
    for what, is_asked in native_only.items():
        if is_asked and not config.is_native:
            raise StartupError(
                f"{what} is not supported for a model that runs on transformers' modules"
            )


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
    check_options(spec)  # before any process starts
    logger.info("loading weights: %s on %s, %s kernels", dtype, device, backend)
    tp_workers = TpWorkers(spec, device) if ranks > 1 else None
    model = load_model(spec, hardware, tp_workers.shard if tp_workers else WHOLE)

    config, page_size = spec.model.digest(), options.page_size
    kv_dtype, version = options.kv_cache_dtype, options.weight_version or ""
    mtp = bool(spec.model.mtp_pool_layers)
    fingerprint = Fingerprint(model.identity, dtype, page_size, config, kv_dtype, version, mtp)
    capacity, kv_only = _capacity(spec, model, pool_tokens), spec.kv_only
    make_runner = partial(TpRunner, tp_workers) if tp_workers else ModelRunner
    runner = make_runner(
        model.decoder,
        fingerprint,
        capacity,
        kv_only=kv_only,
        tower=model.tower,
        adapters=model.adapters,
    )
    tokens, gib = capacity.pages * page_size, sum(x.nbytes for x in runner.pools) / memory.GIB
    held = model.decoder.weight_bytes / memory.GIB
    logger.info(
        "warming up, with %.2f GiB of weights and a KV pool of %s tokens (%.2f GiB)",
        *(held, f"{tokens:,}", gib),
    )
    runner.warm_up()
    if not kv_only:
        _check_finite(runner)
    if not spec.model.is_native:
        logger.info("this model runs on transformers' modules, with no graphs, and so more slowly")
        return runner
    if device.type == "cuda" and backend == "triton" and options.cuda_graphs:
        _capture_graphs(runner)
    if backend == "cpu" and ranks == 1 and not kv_only:
        with suppress(cpu.NotRecordableError):  # its steps give the same bits, a little later
            runner.capture_cpu_graphs()
    return runner


def _check_finite(runner: ModelRunner) -> None:
    """One token passes through all the weights but other tokens' embeddings and some experts."""
    logits = runner.model.logits(runner.run([Span([0], 0, [0])]))
    if not logits.amax().isfinite():
        raise StartupError(
            "the model's output is NaN or infinite; its checkpoint is damaged, "
            "or needs a wider --dtype"
        )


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
        limits = memory.within_states(spec, limits, pool_tokens)
        token_bytes = memory.pooled_bytes(spec.model, options, model.decoder.dtype.itemsize)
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

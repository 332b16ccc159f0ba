"""A worker's memory plan: its step size, its KV pool, and what it needs besides.

It comes from the config alone and imports no torch, so the launcher makes it before any download.
Each worker makes it again, and so all arrive at the same pools without asking what is free.
"""

import os
import shutil
from typing import NamedTuple

from kvrelay.engine import memory
from kvrelay.engine.memory import GIB
from kvrelay.engine.spec import WorkerSpec
from kvrelay.errors import StartupError
from kvrelay.models.config import ModelConfig
from kvrelay.protocol.messages import Role
from kvrelay.transfer.exporter import outbox_bytes, window_bytes

MIB = 2**20
COMPILERS = "cc", "gcc", "clang"  # those that the CPU kernels look for
# The CUDA context and cuBLAS's workspaces grow with the card. These sizes are estimates.
SMALL_CARD_BYTES, SMALL_CARD_OVERHEAD_BYTES = 32 * GIB, 640 * MIB
NCCL_BYTES = 512 * MIB
# Norms and biases are too small to share, and the allocator rounds its blocks up.
SMALL_TENSORS_BYTES = 32 * MIB
# Long steps expand quantized weights into a scratch buffer of this size, and FP8 KV into another.
DEQUANTIZE_SCRATCH_BYTES = 256 * MIB
# Quantizing or unpacking a matrix makes float32 temporaries, of this many bytes for each weight.
QUANTIZE_BYTES_PER_WEIGHT = 16


class StepLimits(NamedTuple):
    tokens: int
    sequences: int


CPU_LIMITS = StepLimits(512, 64)
GPU_LIMITS = StepLimits(2048, 256), StepLimits(1024, 128), StepLimits(512, 64)


class WorkerPlan(NamedTuple):
    """Under tensor parallelism, a GPU's plan is for rank 0, since no other rank holds more."""

    limits: StepLimits
    weight_bytes: int  # of all the workers on the device together
    fixed_bytes: int  # of this worker, besides weights and KV
    pool_tokens: int
    token_bytes: int
    host_pages: int

    @property
    def pool_bytes(self) -> int:
        return self.pool_tokens * self.token_bytes


class Loaded(NamedTuple):
    """What a worker finds on its GPU once it has loaded the model."""

    shared_bytes: int
    own_bytes: int
    free_bytes: int


def plan_cpu(spec: WorkerSpec) -> WorkerPlan:
    options, config = spec.options, spec.model
    element_bytes = 4 if options.dtype in ("auto", "float32") else 2
    matrix_bytes = element_bytes
    has_compiler = any(map(shutil.which, os.environ.get("CC", "").split()[:1] or COMPILERS))
    if options.kernels == "cpu" or (options.kernels == "auto" and has_compiler):
        matrix_bytes = min(element_bytes, _checkpoint_element_bytes(config))
    weights = _copies(spec) * config.weight_bytes(matrix_bytes, options.quantization)
    limits = step_limits(spec, CPU_LIMITS)
    token_bytes = memory.token_bytes(config, options, element_bytes)
    tokens = options.max_total_tokens or memory.cpu_pool_tokens(token_bytes)
    fixed = _role_bytes(spec, spec.role, element_bytes, limits)
    tokens, host_pages = _whole_pages(spec, tokens), _host_pages(spec, element_bytes)
    return WorkerPlan(limits, weights, fixed, tokens, token_bytes, host_pages)


def plan_gpu(spec: WorkerSpec, card_bytes: int, loaded: Loaded | None = None) -> WorkerPlan:
    """`loaded` matters only if the weights take more than the config says, as unshared ones do."""
    options, config, share = spec.options, spec.model, spec.gpu_share
    element_bytes = {"auto": _checkpoint_element_bytes(config), "float32": 4}.get(options.dtype, 2)
    kv_heads = -(-config.num_kv_heads // options.tensor_parallel_size)
    token_bytes = memory.token_bytes(config, options, element_bytes)
    token_bytes = token_bytes * kv_heads // config.num_kv_heads
    planned_weights = _gpu_weight_bytes(spec, element_bytes)
    found_weights = loaded.shared_bytes + share.workers * loaded.own_bytes if loaded else 0
    weights = max(planned_weights, found_weights)
    overhead, loading = _overhead_bytes(spec, card_bytes), _loading_bytes(spec, element_bytes)
    # A worker may still be loading when the others have taken their pools.
    budget = int(card_bytes * options.gpu_memory_fraction)
    budget = min(budget, card_bytes - (share.workers - 1) * loading)

    # Steps are as large as they can be while the pools get twice the memory that steps take.
    roles = share.roles or (spec.role,) * share.workers
    for defaults in GPU_LIMITS:
        limits = step_limits(spec, defaults)
        steps = sum(_role_bytes(spec, role, element_bytes, limits) for role in roles)
        pools = budget - weights - share.workers * overhead - steps
        if pools >= max(2 * steps, share.workers * (options.max_total_tokens or 0) * token_bytes):
            break
    mean_step = -(-steps // share.workers)
    tokens = memory.gpu_pool_tokens(
        budget, mean_step, share, token_bytes, options.max_total_tokens, weights, overhead
    )
    if (peak := weights + share.workers * (overhead + loading)) > card_bytes:
        raise StartupError(
            f"too little GPU memory: loading needs {peak / GIB:.1f} GiB at its peak, and the card "
            f"has {card_bytes / GIB:.1f}; try --quantization, --tensor-parallel-size or --prefill 0"
        )
    step = _role_bytes(spec, spec.role, element_bytes, limits)
    if loaded and found_weights > planned_weights and not options.max_total_tokens:
        # The other workers may have kept to the plan, and taken pools that leave less than this.
        tokens = min(tokens, max(memory.MIN_POOL_TOKENS, (loaded.free_bytes - step) // token_bytes))
    tokens, host_pages = _whole_pages(spec, tokens), _host_pages(spec, element_bytes)
    return WorkerPlan(limits, weights, overhead + step, tokens, token_bytes, host_pages)


def step_limits(spec: WorkerSpec, defaults: StepLimits) -> StepLimits:
    return StepLimits(
        spec.options.max_step_tokens or defaults.tokens,
        spec.options.max_running_requests or defaults.sequences,
    )


def _whole_pages(spec: WorkerSpec, tokens: int) -> int:
    if tokens < spec.options.page_size:
        raise StartupError(f"a pool of {tokens} tokens holds no page; raise --max-total-tokens")
    return tokens - tokens % spec.options.page_size


def _page_bytes(spec: WorkerSpec, element_bytes: int) -> int:
    """A page travels, and is kept in host memory, with every rank's heads."""
    return memory.token_bytes(spec.model, spec.options, element_bytes) * spec.options.page_size


def _host_pages(spec: WorkerSpec, element_bytes: int) -> int:
    return memory.host_pages(spec.options.host_cache_gb, _page_bytes(spec, element_bytes))


def _checkpoint_element_bytes(config: ModelConfig) -> int:
    return 4 if config.dtype == "float32" else 2


def _copies(spec: WorkerSpec) -> int:
    return 1 if spec.cluster.share_memory else spec.gpu_share.workers


def _shares_memory(spec: WorkerSpec) -> bool:
    return spec.cluster.share_memory and spec.gpu_share.workers > 1


def _role_bytes(spec: WorkerSpec, role: Role, element_bytes: int, limits: StepLimits) -> int:
    """Bounds a worker's activations and transfer buffers, and a decode worker's logits."""
    config, page_bytes = spec.model, _page_bytes(spec, element_bytes)
    step_pages = limits.tokens // spec.options.page_size
    total = window_bytes(page_bytes, step_pages)
    if _shares_memory(spec) and spec.cluster.kv_transfer == "auto":
        total += outbox_bytes(page_bytes, step_pages)
    if config.image_token is not None:
        total += memory.KEPT_IMAGE_BYTES
    if role == "prefill":
        return total + memory.activation_bytes(config, element_bytes, limits.tokens)
    if spec.draft:
        total += memory.draft_bytes(spec.draft.model, element_bytes)
    return total + memory.step_bytes(config, element_bytes, *limits)


def _overhead_bytes(spec: WorkerSpec, card_bytes: int) -> int:
    is_small = card_bytes <= SMALL_CARD_BYTES
    total = SMALL_CARD_OVERHEAD_BYTES if is_small else memory.CUDA_OVERHEAD_BYTES
    if spec.options.tensor_parallel_size > 1:
        total += NCCL_BYTES
    if spec.model.scheme_with(spec.options.quantization):
        total += DEQUANTIZE_SCRATCH_BYTES
    if spec.options.kv_cache_dtype == "fp8":
        total += DEQUANTIZE_SCRATCH_BYTES
    return total


def _gpu_weight_bytes(spec: WorkerSpec, element_bytes: int) -> int:
    """Counts what all the workers on a card hold. Rank 0 has the embedding and the head whole."""
    config = spec.model
    tables = _table_bytes(config, element_bytes) * (1 if config.tied_embeddings else 2)
    layers = config.weight_bytes(element_bytes, spec.options.quantization) - tables
    rope = config.context_length * config.head_dim * 4
    one_copy = tables + int(layers * _rank_0_share(spec))
    return _copies(spec) * one_copy + spec.gpu_share.workers * (rope + SMALL_TENSORS_BYTES)


def _rank_0_share(spec: WorkerSpec) -> float:
    """Ranks divide the KV heads, unevenly if they must, until each has only one."""
    kv_heads, ranks = spec.model.num_kv_heads, spec.options.tensor_parallel_size
    return -(-kv_heads // ranks) / kv_heads if ranks <= kv_heads else 1 / ranks


def _table_bytes(config: ModelConfig, element_bytes: int) -> int:
    return config.vocab_size * config.hidden_size * element_bytes


def _loading_bytes(spec: WorkerSpec, element_bytes: int) -> int:
    """Bounds what a worker holds for a moment as it loads, beyond the weights themselves."""
    config, mixture = spec.model, spec.model.mixture
    scheme = config.scheme_with(spec.options.quantization)
    projection = config.hidden_size * config.intermediate_size * _rank_0_share(spec)
    fused = 2 * projection * (QUANTIZE_BYTES_PER_WEIGHT / 2 if scheme else element_bytes)
    if mixture:
        stack = 2 * mixture.experts * mixture.width * config.hidden_size * _rank_0_share(spec)
        fused = max(fused, stack * (scheme.bytes_per_weight if scheme else element_bytes))
    if not _shares_memory(spec):
        return int(fused)
    # It holds its own copy, and a block that is dropped if another worker gives the tensor first.
    return 2 * max(int(fused), _table_bytes(config, element_bytes))

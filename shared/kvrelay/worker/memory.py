"""A worker's memory plan: its step size, its KV pool, and what it needs besides.

It comes from the config alone and imports no torch, so the launcher makes it before any download.
Each worker makes it again, and so all arrive at the same pools without asking what is free.
"""

import math
import os
import shutil
from typing import NamedTuple

from kvrelay.cgroups import memory_limit
from kvrelay.config.model import ModelInfo
from kvrelay.config.worker import KEPT_IMAGE_BYTES, GpuShare, WorkerSpec
from kvrelay.errors import StartupError
from kvrelay.kvcache.groups import STATE_ELEMENT_BYTES, CacheGroup
from kvrelay.options import EngineOptions
from kvrelay.protocol.messages import Role
from kvrelay.transfer.flow_control import staging_bytes, window_bytes

GIB = 2**30
MIN_POOL_TOKENS = 1024
CPU_POOL_BYTES = 2 * GIB
CPU_POOL_MAX_TOKENS = 2**17
# Python, torch and a step's tensors in one worker on CPU, with its part of a gateway.
CPU_PROCESS_BYTES = 384 * 2**20
# A small model could fit many more, but each page also costs host memory, here and in the gateway.
GPU_POOL_MAX_TOKENS = 2**24
# The CUDA context, cuBLAS workspaces and captured graphs. An estimate, on the safe side.
CUDA_OVERHEAD_BYTES = GIB
# Logits are copied by penalties and logprobs: this many float32 rows live for each sequence,
# the penalties' counts among them.
LOGITS_COPIES = 6
# Prompt logprobs run the output head on this many positions at a time.
SCORED_ROWS = 128
DRAFT_POOL_MAX_TOKENS = 2**15


def token_bytes(config: ModelInfo, options: EngineOptions, element_bytes: int) -> int:
    """Returns the size of one token's KV, over all ranks."""
    return config.kv_elements_per_token * (1 if options.kv_cache_dtype == "fp8" else element_bytes)


def pooled_bytes(
    config: ModelInfo, options: EngineOptions, element_bytes: int, ranks: int = 1
) -> int:
    """Returns what one of so many ranks holds for each token of a pool, in both cache groups."""
    sizes = _group_bytes(config, options, element_bytes, ranks)
    return math.ceil(sum(group.share * size for group, size in sizes))


def _spare_bytes(spec: WorkerSpec, element_bytes: int, step_tokens: int, ranks: int) -> int:
    size = spec.options.page_size
    groups = _group_bytes(spec.model, spec.options, element_bytes, ranks)
    return sum(x.spare_pages(size, step_tokens) * x.rows(size) * each for x, each in groups)


def snapshot_bytes(config: ModelInfo) -> int:
    return group.elements * STATE_ELEMENT_BYTES if (group := config.recurrent_group) else 0


def _group_bytes(
    config: ModelInfo, options: EngineOptions, element_bytes: int, ranks: int
) -> list[tuple[CacheGroup, int]]:
    """Returns each cache group, with the size on rank 0 of one token's KV in it, or one state."""
    each = 1 if options.kv_cache_dtype == "fp8" else element_bytes
    sizes = []
    for group in config.cache_groups:
        elements = group.elements // group.kv_heads * -(-group.kv_heads // ranks)
        sizes.append((group, elements * (STATE_ELEMENT_BYTES if group.is_recurrent else each)))
    return sizes


def cpu_pool_tokens(token_bytes: int) -> int:
    return min(CPU_POOL_BYTES // token_bytes, CPU_POOL_MAX_TOKENS)


def installed_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def host_bytes() -> int:
    """Returns the host's memory, or the container's limit if that is less."""
    return min(installed_bytes(), memory_limit() or installed_bytes())


def host_pages(gib: float, page_bytes: int) -> int:
    installed = host_bytes() / GIB
    if gib > installed:
        raise StartupError(f"--host-cache-gb {gib:g} is more than the host's {installed:.1f} GiB")
    if 0 < gib * GIB < page_bytes:
        raise StartupError(f"--host-cache-gb {gib:g} holds no page of {page_bytes} bytes")
    return int(gib * GIB) // page_bytes


def max_sampled_rows(sequences: int) -> int:
    """Counts a row for each sequence, and spare ones for the tokens that are proposed."""
    return sequences + SCORED_ROWS


def draft_pool_tokens(target_pool_tokens: int) -> int:
    return min(target_pool_tokens, DRAFT_POOL_MAX_TOKENS)


def draft_bytes(config: ModelInfo, element_bytes: int) -> int:
    """Returns a draft model's weights and pool."""
    pool = DRAFT_POOL_MAX_TOKENS * config.kv_elements_per_token
    group = config.recurrent_group
    states = snapshot_bytes(config) * group.pool_pages(DRAFT_POOL_MAX_TOKENS, 1, 0) if group else 0
    return config.weight_bytes(element_bytes) + pool * element_bytes + states


def activation_bytes(config: ModelInfo, element_bytes: int, step_tokens: int) -> int:
    """Returns a bound on one step's activations."""
    qkv = (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
    width = 4 * config.hidden_size + 3 * qkv + config.mlp_activations
    if config.recurrent_group:  # Its kernels work in float32, on rows about as wide as these.
        width += 3 * qkv
    # Doubled, since the allocator keeps blocks of sizes that the next step cannot use.
    return 2 * step_tokens * width * element_bytes


def step_bytes(config: ModelInfo, element_bytes: int, step_tokens: int, sequences: int) -> int:
    """Returns a bound on one step's activations and logits."""
    activations = activation_bytes(config, element_bytes, step_tokens)
    return activations + max_sampled_rows(sequences) * config.vocab_size * 4 * LOGITS_COPIES


def gpu_pool_tokens(
    budget: int,
    worker_bytes: int,
    share: GpuShare,
    token_bytes: int,
    asked: int | None = None,
    shared_bytes: int = 0,
    overhead_bytes: int = CUDA_OVERHEAD_BYTES,
) -> int:
    """`budget` and `shared_bytes` are of the whole card; `worker_bytes` is each one's, besides KV.

    Workers start together, so free memory would be a race; this arithmetic gives all one answer.
    """
    fixed = shared_bytes + share.workers * (worker_bytes + overhead_bytes)
    tokens_for_all = (budget - fixed) // token_bytes
    if tokens_for_all < (asked or MIN_POOL_TOKENS) * share.workers:
        raise StartupError(
            f"too little GPU memory: {share.workers} worker(s) may use {budget / GIB:.1f} GiB and "
            f"need {fixed / GIB:.1f} GiB before any KV, which leaves each a pool of "
            f"{max(0, tokens_for_all // share.workers)} tokens; raise --gpu-memory-fraction, "
            "ask for fewer --max-total-tokens, or need less with --quantization, "
            "--tensor-parallel-size or --prefill 0"
        )
    return asked or min(int(tokens_for_all * share.pool), GPU_POOL_MAX_TOKENS)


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
    """It holds what a worker finds on its GPU once it has loaded the model."""

    shared_bytes: int
    own_bytes: int
    free_bytes: int


def plan_cpu(spec: WorkerSpec) -> WorkerPlan:
    options, config = spec.options, spec.model
    element_bytes = 4 if options.dtype in ("auto", "float32") else 2
    matrix_bytes = element_bytes
    has_compiler = any(map(shutil.which, os.environ.get("CC", "").split()[:1] or COMPILERS))
    is_compiled = options.kernels == "cpu" or (options.kernels == "auto" and has_compiler)
    if is_compiled and config.is_native:
        matrix_bytes = min(element_bytes, _checkpoint_element_bytes(config))
    weights = _copies(spec) * config.weight_bytes(matrix_bytes, options.quantization)
    weights += spec.gpu_share.workers * _adapter_bytes(spec, 4)
    limits = step_limits(spec, CPU_LIMITS)
    per_token = pooled_bytes(config, options, element_bytes)
    each = (host_bytes() - weights) // spec.gpu_share.workers - CPU_PROCESS_BYTES
    fitting = max(MIN_POOL_TOKENS, int(each - options.host_cache_gb * GIB) // per_token)
    tokens = options.max_total_tokens or min(cpu_pool_tokens(per_token), fitting)
    fixed = _role_bytes(spec, spec.role, element_bytes, limits)
    tokens, host_pages = _whole_pages(spec, tokens), _host_pages(spec, element_bytes)
    limits = within_states(spec, limits, tokens)
    return WorkerPlan(limits, weights, fixed, tokens, per_token, host_pages)


def plan_gpu(spec: WorkerSpec, card_bytes: int, loaded: Loaded | None = None) -> WorkerPlan:
    """`loaded` matters only if the weights take more than the config says, as unshared ones do."""
    options, config, share = spec.options, spec.model, spec.gpu_share
    element_bytes = {"auto": _checkpoint_element_bytes(config), "float32": 4}.get(options.dtype, 2)
    per_token = pooled_bytes(config, options, element_bytes, options.tensor_parallel_size)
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
        if pools >= max(2 * steps, share.workers * (options.max_total_tokens or 0) * per_token):
            break
    mean_step = -(-steps // share.workers)
    tokens = gpu_pool_tokens(
        budget, mean_step, share, per_token, options.max_total_tokens, weights, overhead
    )
    if (peak := weights + share.workers * (overhead + loading)) > card_bytes:
        raise StartupError(
            f"too little GPU memory: loading needs {peak / GIB:.1f} GiB at its peak, and the card "
            f"has {card_bytes / GIB:.1f}; try --quantization, --tensor-parallel-size or --prefill 0"
        )
    step = _role_bytes(spec, spec.role, element_bytes, limits)
    if loaded and found_weights > planned_weights and not options.max_total_tokens:
        # The other workers may have kept to the plan, and taken pools that leave less than this.
        tokens = min(tokens, max(MIN_POOL_TOKENS, (loaded.free_bytes - step) // per_token))
    tokens, host_pages = _whole_pages(spec, tokens), _host_pages(spec, element_bytes)
    limits = within_states(spec, limits, tokens)
    return WorkerPlan(limits, weights, overhead + step, tokens, per_token, host_pages)


def step_limits(spec: WorkerSpec, defaults: StepLimits) -> StepLimits:
    return StepLimits(
        spec.options.max_step_tokens or defaults.tokens,
        spec.options.max_running_requests or defaults.sequences,
    )


def within_states(spec: WorkerSpec, limits: StepLimits, pool_tokens: int) -> StepLimits:
    """Each running sequence holds a state, and a third of them is left for snapshots."""
    if not (group := spec.model.recurrent_group):
        return limits
    slots = group.pool_pages(pool_tokens, 1, limits.tokens) - 1
    return limits._replace(sequences=min(limits.sequences, slots * 2 // 3))


def _whole_pages(spec: WorkerSpec, tokens: int) -> int:
    if tokens < spec.options.page_size:
        raise StartupError(f"a pool of {tokens} tokens holds no page; raise --max-total-tokens")
    return tokens - tokens % spec.options.page_size


def _page_bytes(spec: WorkerSpec, element_bytes: int) -> int:
    """A page travels, and is kept in host memory, with every rank's heads."""
    return token_bytes(spec.model, spec.options, element_bytes) * spec.options.page_size


def _host_pages(spec: WorkerSpec, element_bytes: int) -> int:
    page_bytes = pooled_bytes(spec.model, spec.options, element_bytes) * spec.options.page_size
    return host_pages(spec.options.host_cache_gb, page_bytes)


def _checkpoint_element_bytes(config: ModelInfo) -> int:
    return 4 if config.dtype == "float32" else 2


def _copies(spec: WorkerSpec) -> int:
    return 1 if spec.cluster.share_memory else spec.gpu_share.workers


def _shares_memory(spec: WorkerSpec) -> bool:
    return spec.cluster.share_memory and spec.gpu_share.workers > 1


def _role_bytes(spec: WorkerSpec, role: Role, element_bytes: int, limits: StepLimits) -> int:
    """Bounds a worker's activations and transfer buffers, and a decode worker's logits."""
    config, page_bytes = spec.model, _page_bytes(spec, element_bytes)
    step_pages = limits.tokens // spec.options.page_size
    total = window_bytes(page_bytes, step_pages) + snapshot_bytes(config)
    total += _spare_bytes(spec, element_bytes, limits.tokens, spec.options.tensor_parallel_size)
    if _shares_memory(spec) and spec.cluster.kv_transfer == "auto":
        total += staging_bytes(page_bytes, step_pages, snapshot_bytes(config))
    if config.image_token is not None:
        total += KEPT_IMAGE_BYTES
    if role == "prefill":
        return total + activation_bytes(config, element_bytes, limits.tokens)
    if spec.draft:
        total += draft_bytes(spec.draft.model, element_bytes)
    return total + step_bytes(config, element_bytes, *limits)


def _overhead_bytes(spec: WorkerSpec, card_bytes: int) -> int:
    is_small = card_bytes <= SMALL_CARD_BYTES
    total = SMALL_CARD_OVERHEAD_BYTES if is_small else CUDA_OVERHEAD_BYTES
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
    rope = 4 * config.context_length * _rope_width(config)
    one_copy = tables + int(layers * _rank_0_share(spec))
    own = rope + SMALL_TENSORS_BYTES + _adapter_bytes(spec, element_bytes)
    return _copies(spec) * one_copy + spec.gpu_share.workers * own


def _adapter_bytes(spec: WorkerSpec, element_bytes: int) -> int:
    """Estimates the slots for adapters, from the inputs and outputs of a usual layer's matrices."""
    config, (slots, rank) = spec.model, spec.adapter_room
    heads = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    sides = 7 * config.hidden_size + heads + 3 * config.intermediate_size
    return slots * (rank + -rank % 16) * config.num_layers * sides * element_bytes


def _rope_width(config: ModelInfo) -> int:
    """Counts the floats that the tables of angles have for one position."""
    is_whole = config.rope.rope_type == "proportional"
    own = config.head_dim if is_whole else config.rope.rotated_elements(config.head_dim)
    return own + (config.cache_groups[-1].head_dim if config.sliding_rope else 0)


def _rank_0_share(spec: WorkerSpec) -> float:
    """Ranks divide the KV heads, unevenly if they must, until each has only one."""
    kv_heads, ranks = spec.model.num_kv_heads, spec.options.tensor_parallel_size
    return -(-kv_heads // ranks) / kv_heads if ranks <= kv_heads else 1 / ranks


def _table_bytes(config: ModelInfo, element_bytes: int) -> int:
    return config.vocab_size * config.hidden_size * element_bytes


def _loading_bytes(spec: WorkerSpec, element_bytes: int) -> int:
    """Bounds what a worker holds for a moment as it loads, beyond the weights themselves."""
    config, moe = spec.model, spec.model.moe
    scheme = config.scheme_with(spec.options.quantization)
    projection = config.hidden_size * config.intermediate_size * _rank_0_share(spec)
    fused = 2 * projection * (QUANTIZE_BYTES_PER_WEIGHT / 2 if scheme else element_bytes)
    if moe:
        stack = 2 * moe.experts * moe.width * config.hidden_size * _rank_0_share(spec)
        fused = max(fused, stack * (scheme.bytes_per_weight if scheme else element_bytes))
    if not _shares_memory(spec):
        return int(fused)
    # It holds its own copy, and a block that is dropped if another worker gives the tensor first.
    return 2 * max(int(fused), _table_bytes(config, element_bytes))

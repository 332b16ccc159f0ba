"""The sizes from which `kvrelay.engine.plan` works out a worker's KV pool."""

import os

from msgspec import Struct

from kvrelay.errors import StartupError
from kvrelay.models.config import ModelConfig
from kvrelay.options import EngineOptions
from kvrelay.protocol.messages import Role

GIB = 2**30
MIN_POOL_TOKENS = 1024
CPU_POOL_BYTES = 2 * GIB
CPU_POOL_MAX_TOKENS = 2**17
# A small model could fit many more, but each page also costs host memory, here and in the gateway.
GPU_POOL_MAX_TOKENS = 2**24
# The CUDA context, cuBLAS workspaces and captured graphs. An estimate, on the safe side.
CUDA_OVERHEAD_BYTES = GIB
# Logits are copied by penalties and logprobs: this many float32 rows live for each sequence.
LOGITS_COPIES = 6
# Prompt logprobs run the output head on this many positions at a time.
SCORED_ROWS = 128
DRAFT_POOL_MAX_TOKENS = 2**15
# A worker keeps this much of the vision tower's output, for tiles that are needed again.
KEPT_IMAGE_BYTES = 64 * 2**20


class GpuShare(Struct, frozen=True):
    """A worker's part in a GPU. Each worker pays its fixed costs; `pool` divides what is left."""

    workers: int = 1
    pool: float = 1.0
    with_prefill: bool = False
    roles: tuple[Role, ...] = ()  # of all the workers; if it is empty, they are like this one


def token_bytes(config: ModelConfig, options: EngineOptions, element_bytes: int) -> int:
    """Of one token's KV, over all ranks."""
    return config.kv_elements_per_token * (1 if options.kv_cache_dtype == "fp8" else element_bytes)


def cpu_pool_tokens(token_bytes: int) -> int:
    return min(CPU_POOL_BYTES // token_bytes, CPU_POOL_MAX_TOKENS)


def installed_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def host_pages(gib: float, page_bytes: int) -> int:
    installed = installed_bytes() / GIB
    if gib > installed:
        raise StartupError(f"--host-cache-gb {gib:g} is more than the host's {installed:.1f} GiB")
    if 0 < gib * GIB < page_bytes:
        raise StartupError(f"--host-cache-gb {gib:g} holds no page of {page_bytes} bytes")
    return int(gib * GIB) // page_bytes


def max_sampled_rows(sequences: int) -> int:
    """One for each sequence, and spare ones for the tokens that are proposed."""
    return sequences + SCORED_ROWS


def draft_pool_tokens(target_pool_tokens: int) -> int:
    return min(target_pool_tokens, DRAFT_POOL_MAX_TOKENS)


def draft_bytes(config: ModelConfig, element_bytes: int) -> int:
    """A draft model's weights and pool."""
    pool = DRAFT_POOL_MAX_TOKENS * config.kv_elements_per_token
    return config.weight_bytes(element_bytes) + pool * element_bytes


def activation_bytes(config: ModelConfig, element_bytes: int, step_tokens: int) -> int:
    """A bound on one step's activations."""
    qkv = (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
    width = 4 * config.hidden_size + 3 * qkv + config.mlp_activations
    # Doubled, since the allocator keeps blocks of sizes that the next step cannot use.
    return 2 * step_tokens * width * element_bytes


def step_bytes(config: ModelConfig, element_bytes: int, step_tokens: int, sequences: int) -> int:
    """A bound on one step's activations and logits."""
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

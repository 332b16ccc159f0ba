"""Each op checks what the C code assumes of its tensors, makes the output, and calls the kernel.

The kernels use as many threads as torch does. They trust a batch's positions, slots and page ids,
as the Triton kernels do.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, get_num_threads

from kvrelay_kernels import reference
from kvrelay_kernels.batch import RaggedBatch, SamplingBatch
from kvrelay_kernels.cpu.library import (
    FORMATS,
    ActivationStruct,
    DeltaStruct,
    LoraStruct,
    MixtureStruct,
    StepStruct,
    native,
)
from kvrelay_kernels.cpu.panels import lay_out
from kvrelay_kernels.lora import BLOCK, TILE_TOKENS, LoraWeights
from kvrelay_kernels.matrix import PackedWeight
from kvrelay_kernels.options import (
    SILU,
    USUAL_ATTENTION,
    USUAL_EXPERTS,
    Activation,
    AttentionOptions,
    ExpertOptions,
)
from kvrelay_kernels.reference.sampling import filter_cutoff
from kvrelay_kernels.states import DeltaWeights, StateBatch


def _address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int | None:
    if tensor is None:
        return None
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_contiguous() and tensor.is_cpu:
        return tensor.data_ptr()
    raise ValueError(
        f"a CPU kernel takes contiguous {dtype} {list(shape)}, not {tensor.dtype} "
        f"{list(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
    )


def linear(x: Tensor, matrix: PackedWeight, bias: Tensor | None = None) -> Tensor:
    dtype, rows, (_, outputs, inputs) = x.dtype, x.shape[0], matrix.shape
    panels, out = lay_out(matrix, dtype), x.new_empty((rows, outputs))
    native().linear(
        get_num_threads(),
        panels.struct,
        FORMATS[dtype],
        rows,
        _address(x, dtype, rows, inputs),
        _address(bias, dtype, outputs),
        out.data_ptr(),
    )
    return out


def quantized_matmul(x: Tensor, matrix: PackedWeight) -> Tensor:
    return linear(x, matrix)


def batched_linear(x: Tensor, matrix: PackedWeight) -> Tensor:
    x, dtype, rows, (stack, outputs, inputs) = x.contiguous(), x.dtype, x.shape[1], matrix.shape
    panels, out = lay_out(matrix, dtype), x.new_empty((stack, rows, outputs))
    given = _address(x, dtype, stack, rows, inputs)
    native().batched_linear(
        get_num_threads(), panels.struct, FORMATS[dtype], rows, given, out.data_ptr()
    )
    return out


def add_lora(x: Tensor, out: Tensor, weights: LoraWeights, tiles: Tensor) -> None:
    dtype, (rows, outputs), (slots, parts, inputs, rank) = x.dtype, out.shape, weights.down.shape
    lora = LoraStruct(
        *(FORMATS[dtype], parts, inputs, outputs, rank),
        _address(weights.down, torch.float32, slots, parts, inputs, rank - rank % BLOCK),
        _address(weights.up, torch.float32, slots, rank, outputs + BLOCK),
        _address(weights.ranks, torch.int32, slots, parts),
        _address(weights.bounds, torch.int32, parts + 1),
    )
    native().add_lora(
        get_num_threads(),
        lora,
        len(tiles),
        _address(tiles, torch.int32, len(tiles), 1 + TILE_TOKENS),
        _address(x, dtype, rows, inputs),
        _address(out, dtype, rows, outputs),
    )


def embed(tokens: Tensor, matrix: PackedWeight, dtype: torch.dtype) -> Tensor:
    if matrix.format != "plain":
        raise ValueError(f"embeddings must be plain, not {matrix.format}")
    count, (_, vocab_size, width), tokens = tokens.shape[0], matrix.shape, tokens.int()
    panels, out = lay_out(matrix, dtype), tokens.new_empty((count, width), dtype=dtype)
    ids = _address(tokens, torch.int32, count)
    threads = get_num_threads()
    if not native().embed(threads, panels.struct, FORMATS[dtype], count, ids, out.data_ptr()):
        raise IndexError(f"a token is outside the vocabulary of {vocab_size}")
    return out


def mix_experts(
    x: Tensor,
    logits: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    top_k: int,
    normalize: bool,
    slots: Tensor | None = None,
    options: ExpertOptions = USUAL_EXPERTS,
) -> Tensor:
    """Steps are padded only for CUDA graphs, so it has no use for `slots`."""
    dtype, tokens, (experts, width, wide) = x.dtype, x.shape[0], down.shape
    if gate_up.shape != (experts, 2 * wide, width) or not 1 <= top_k <= experts:
        raise ValueError(f"cannot mix {top_k} of experts {gate_up.shape} and {down.shape}")
    first, second, out = lay_out(gate_up, dtype), lay_out(down, dtype), torch.empty_like(x)
    groups, logits = options.groups, logits.float()
    if groups > 1 and (experts % groups or not options.top_groups <= groups <= experts // 2):
        raise ValueError(f"cannot choose {options.top_groups} of {groups} groups of {experts}")
    mixture = MixtureStruct(
        *(top_k, normalize, groups, options.top_groups),
        _address(options.choice_bias, torch.float32, experts),
        _address(options.scales, torch.float32, experts),
        _address(options.gate_up_bias, dtype, experts, 2 * wide),
        _address(options.down_bias, dtype, experts, width),
        ActivationStruct(*options.activation),
    )
    native().mix_experts(
        get_num_threads(),
        first.struct,
        second.struct,
        FORMATS[dtype],
        tokens,
        mixture,
        _address(x, dtype, tokens, width),
        _address(logits, torch.float32, tokens, experts),
        out.data_ptr(),
    )
    return out


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    dtype, (rows, width) = x.dtype, x.shape
    out, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    native().add_rms_norm(
        get_num_threads(),
        FORMATS[dtype],
        rows,
        width,
        eps,
        _address(x, dtype, rows, width),
        _address(residual, dtype, rows, width),
        _address(weight, dtype, width),
        out.data_ptr(),
        total.data_ptr(),
    )
    return out, total


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    return activate(gate_up, SILU)


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    dtype, (rows, both) = gate_up.dtype, gate_up.shape
    out, given = gate_up.new_empty((rows, both // 2)), _address(gate_up, dtype, rows, both & ~1)
    struct = ActivationStruct(*activation)
    native().activate(
        get_num_threads(), FORMATS[dtype], rows, both // 2, struct, given, out.data_ptr()
    )
    return out


def new_pool(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each head's keys lie together in memory, so that attention reads them as one stream."""
    layers, halves, pages, page_size, kv_heads, head_dim = shape
    by_head = layers, halves, kv_heads, pages, page_size, head_dim
    return torch.empty(by_head, dtype=dtype, device=device).movedim(2, 4)


def gather_pages(pool: Tensor, pages: Tensor) -> Tensor:
    if pool.is_contiguous():
        return reference.gather_pages(pool, pages)
    data = pool.new_empty((len(pages), *pool.shape[:2], *pool.shape[3:]))
    _copy_pages(pool, pages, data, into_pool=False)
    return data


def scatter_pages(pool: Tensor, pages: Tensor, data: Tensor) -> None:
    if pool.is_contiguous():
        reference.scatter_pages(pool, pages, data)
    else:
        _copy_pages(pool, pages, data.contiguous(), into_pool=True)


def _copy_pages(pool: Tensor, pages: Tensor, data: Tensor, *, into_pool: bool) -> None:
    layers, halves, pool_pages, page_size, kv_heads, head_dim = pool.shape
    pages, by_head = pages.int(), pool.movedim(4, 2)
    if not native().copy_pages(
        get_num_threads(),
        into_pool,
        *(len(pages), layers * halves, kv_heads, pool_pages, page_size),
        head_dim * pool.element_size(),
        _address(pages, torch.int32, len(pages)),
        _address(by_head, pool.dtype, *by_head.shape),
        _address(data, pool.dtype, len(pages), layers, halves, page_size, kv_heads, head_dim),
    ):
        raise IndexError(f"a page is outside the pool of {pool_pages}")


def _step(batch: RaggedBatch, kv: Tensor, dtype: torch.dtype, heads: int) -> StepStruct:
    """Describes the step, and checks the layout of its KV, once for all its layers."""
    key = StepStruct, dtype, heads, kv.dtype, kv.shape, kv.stride(), kv.is_cpu
    if (step := batch.memo.get(key)) is None:
        tokens, (halves, pool_pages, page_size, kv_heads, head_dim) = len(batch.tokens), kv.shape
        if heads <= 0 or heads % kv_heads:
            raise ValueError(f"{heads} query heads cannot share {kv_heads} KV heads")
        is_by_head = not kv.is_contiguous()
        in_memory = kv.movedim(3, 1) if is_by_head else kv
        _address(in_memory, kv.dtype, min(halves, 2), *in_memory.shape[1:])
        arrays = batch.positions, batch.slots, batch.page_starts
        step = batch.memo[key] = StepStruct(
            *(FORMATS[dtype], FORMATS[kv.dtype], tokens, heads, kv_heads, head_dim),
            *(pool_pages, page_size, is_by_head, halves),
            *(_address(each, torch.int32, tokens) for each in arrays),
            _address(batch.pages, torch.int32, len(batch.pages)),
        )
    return step


def rope_and_store(
    qkv: Tensor, kv: Tensor, batch: RaggedBatch, cos_sin: Tensor, qk_norm: Tensor | None, eps: float
) -> Tensor:
    dtype, (halves, _, _, kv_heads, head_dim) = qkv.dtype, kv.shape
    step = _step(batch, kv, dtype, heads := qkv.shape[1] - halves * kv_heads)
    norms, pairs = 0 if qk_norm is None else len(qk_norm), min(cos_sin.shape[2], head_dim // 2)
    queries = qkv.new_empty((step.tokens, heads, head_dim))
    native().rope_and_store(
        get_num_threads(),
        step,
        eps,
        norms,
        pairs,
        _address(qkv, dtype, step.tokens, heads + halves * kv_heads, head_dim),
        _address(qk_norm, dtype, norms, head_dim),
        _address(cos_sin, torch.float32, cos_sin.shape[0], 2, pairs),
        kv.data_ptr(),
        queries.data_ptr(),
    )
    return queries


def paged_attention(
    queries: Tensor,
    kv: Tensor,
    batch: RaggedBatch,
    window: int | None,
    *,
    options: AttentionOptions = USUAL_ATTENTION,
) -> Tensor:
    dtype, heads = queries.dtype, queries.shape[1]
    step, out = _step(batch, kv, dtype, heads), torch.empty_like(queries)
    given = _address(queries, dtype, step.tokens, heads, step.head_dim)
    scale, sinks = (
        options.scale or step.head_dim**-0.5,
        _address(options.sinks, torch.float32, heads),
    )
    masks = window or 0, options.hides_first_key
    native().paged_attention(
        get_num_threads(), step, *masks, scale, sinks, given, kv.data_ptr(), out.data_ptr()
    )
    return out[..., -options.value_dim :] if options.value_dim else out


def gated_delta(
    qkvz: Tensor, gates: Tensor, states: Tensor, batch: StateBatch, weights: DeltaWeights
) -> Tensor:
    dtype, tokens, (slots, key_heads, _) = qkvz.dtype, len(qkvz), states.shape
    taps, heads, value_dim = len(weights.taps), len(weights.rates), len(weights.norm)
    if heads % key_heads or taps < 2:
        raise ValueError(f"cannot run {heads} value heads on {key_heads}, with {taps} taps")
    group, key_dim, spans = heads // key_heads, weights.key_dim, len(batch.starts) - 1
    channels = 2 * key_dim + group * value_dim
    floats = (taps - 1) * channels + group * key_dim * value_dim
    net = DeltaStruct(
        *(FORMATS[dtype], spans, key_heads, group, key_dim, value_dim, taps),
        _address(batch.starts, torch.int32, spans + 1),
        *(_address(x, torch.int32, tokens) for x in (batch.sources, batch.stops, batch.targets)),
        _address(weights.taps, torch.float32, taps, key_heads * channels),
        *(_address(x, torch.float32, heads) for x in (weights.rates, weights.step_bias)),
        _address(weights.norm, torch.float32, value_dim),
        weights.eps,
    )
    out = qkvz.new_empty((tokens, heads * value_dim))
    native().gated_delta(
        get_num_threads(),
        net,
        _address(qkvz, dtype, tokens, key_heads * channels + heads * value_dim),
        _address(gates, dtype, tokens, 2 * heads),
        _address(states, torch.float32, slots, key_heads, floats),
        out.data_ptr(),
    )
    return out


def sample(logits: Tensor, batch: SamplingBatch) -> Tensor:
    rows, vocab_size = logits.shape
    tokens, cutoffs = logits.new_empty(rows, dtype=torch.int64), None
    if batch.filters is not None:
        cutoffs = logits.new_full((rows,), -math.inf)
        for row, temperature in enumerate(batch.temperature.tolist()):
            if temperature:
                cutoffs[row] = filter_cutoff(logits[row], temperature, *batch.filters[row].tolist())
    native().sample(
        get_num_threads(),
        rows,
        vocab_size,
        _address(logits, torch.float32, rows, vocab_size),
        _address(batch.temperature, torch.float32, rows),
        _address(batch.noise_keys, torch.int64, rows),
        _address(cutoffs, torch.float32, rows),
        tokens.data_ptr(),
    )
    return tokens

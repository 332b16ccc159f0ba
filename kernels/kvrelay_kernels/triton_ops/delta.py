"""The gated delta net. Every length and slot is data, so one graph serves any step.

A short span goes through the recurrence a token at a time. A long one goes in chunks, as matrix
products (Yang et al., "Gated Delta Networks", 2024). A chunk ends wherever the state is stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import current_target

from kvrelay_kernels.reference import delta as reference
from kvrelay_kernels.states import DeltaWeights, StateBatch

L2_NORM_EPS = tl.constexpr(reference.L2_NORM_EPS)
SHORT_SPAN = tl.constexpr(16)
CHUNK_LEVELS = tl.constexpr(4)
CHUNK = tl.constexpr(16)  # two to that power; at 32, the registers would spill


@triton.jit
def _find_head(
    head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Counts the heads of queries, of keys and of values in turn.

    Returns one's first channel, its width, its key head, and its first channel within that.
    """
    value_head = head - 2 * KEY_HEADS
    is_value = value_head >= 0
    first = tl.where(is_value, 2 * KEY_HEADS * KEY_DIM + value_head * VALUE_DIM, head * KEY_DIM)
    key_head = tl.where(is_value, value_head // GROUP, head % KEY_HEADS)
    within = 2 * KEY_DIM + value_head % GROUP * VALUE_DIM
    within = tl.where(is_value, within, head // KEY_HEADS * KEY_DIM)
    return first, tl.where(is_value, VALUE_DIM, KEY_DIM), key_head, within


@triton.jit
def _last_inputs(
    row: tl.tensor,
    history: tl.tensor,
    offset: tl.tensor,
    back: tl.tensor,
    mask: tl.tensor,
    ROW: tl.constexpr,
    HEAD_CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Returns the inputs that came `back` tokens before one that is `offset` into its span."""
    own = tl.load(row - back * ROW, mask=mask & (back <= offset), other=0.0)
    earlier = history + (TAPS - 1 + offset - back) * HEAD_CHANNELS
    return own.to(tl.float32) + tl.load(earlier, mask=mask & (back > offset), other=0.0)


@triton.jit
def _convolve(
    qkvz: tl.tensor,
    states: tl.tensor,
    sources: tl.tensor,
    offsets: tl.tensor,
    taps: tl.tensor,
    mixed: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    FLOATS: tl.constexpr,
    TAPS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    HEAD_CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    CHANNELS: tl.constexpr = KEY_HEADS * HEAD_CHANNELS
    ROW: tl.constexpr = CHANNELS + KEY_HEADS * GROUP * VALUE_DIM
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, width, key_head, within = _find_head(head, KEY_HEADS, GROUP, KEY_DIM, VALUE_DIM)
    dims, back = tl.arange(0, BLOCK)[None, :], tl.arange(0, TAPS_BLOCK)[:, None]
    mask = (dims < width) & (back < TAPS)
    history = states + (tl.load(sources + token).to(tl.int64) * KEY_HEADS + key_head) * FLOATS
    row, offset = qkvz + token * ROW + first + dims, tl.load(offsets + token)
    x = _last_inputs(row, history + within + dims, offset, back, mask, ROW, HEAD_CHANNELS, TAPS)
    x *= tl.load(taps + (TAPS - 1 - back) * CHANNELS + first + dims, mask=mask, other=0.0)
    y = tl.sum(x, axis=0, keep_dims=True)
    y *= tl.sigmoid(y)
    if head < 2 * KEY_HEADS:
        y *= tl.rsqrt((tl.sum(y * y) + L2_NORM_EPS) * tl.where(head < KEY_HEADS, KEY_DIM, 1))
    tl.store(mixed + token * CHANNELS + first + dims, y, mask=dims < width)


@triton.jit
def _store_inputs(
    qkvz: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    stops: tl.tensor,
    targets: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    FLOATS: tl.constexpr,
    TAPS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """It is a launch of its own, since it may overwrite what `_convolve` reads."""
    HEAD_CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    ROW: tl.constexpr = KEY_HEADS * (HEAD_CHANNELS + GROUP * VALUE_DIM)
    start, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    head = tl.program_id(1)
    first, width, key_head, within = _find_head(head, KEY_HEADS, GROUP, KEY_DIM, VALUE_DIM)
    dims, back = tl.arange(0, BLOCK)[None, :], tl.arange(0, TAPS_BLOCK)[:, None]
    mask, in_slot = (dims < width) & (back < TAPS - 1), states + key_head * FLOATS + within + dims
    at = start
    while at < end:
        at = tl.load(stops + at)
        last = at.to(tl.int64) - 1
        target = tl.load(targets + last).to(tl.int64)
        if target != 0:
            row = qkvz + last * ROW + first + dims
            history = in_slot + tl.load(sources + last).to(tl.int64) * (KEY_HEADS * FLOATS)
            x = _last_inputs(row, history, last - start, back, mask, ROW, HEAD_CHANNELS, TAPS)
            tl.debug_barrier()  # one thread's load may be from where another stores
            rows = (TAPS - 2 - back) * HEAD_CHANNELS
            tl.store(in_slot + target * (KEY_HEADS * FLOATS) + rows, x, mask=mask)


@triton.jit
def _gates(
    at: tl.tensor, mask: tl.tensor, rate: tl.tensor, bias: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns beta and the log of the decay. Both are zero where the mask is not set."""
    beta = tl.sigmoid(tl.load(at, mask=mask, other=0.0).to(tl.float32))
    x = tl.load(at + HEADS, mask=mask, other=0.0).to(tl.float32) + bias
    step = tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))
    return tl.where(mask, beta, 0.0), tl.where(mask, rate * step, 0.0)


@triton.jit
def _advance_chunk(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    beta: tl.tensor,
    log_decay: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the state after a chunk, and the chunk's outputs."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    so_far, in_all = tl.cumsum(log_decay, axis=0), tl.sum(log_decay)
    between = tl.exp(tl.where(i >= j, so_far[:, None] - so_far[None, :], -float("inf")))
    overlap = tl.dot(k, tl.trans(k), input_precision=PRECISION) * between * beta[:, None]
    # This inverts one plus the part of `overlap` below the diagonal, by blocks that double in size.
    inverse = (i == j).to(tl.float32)
    for level in tl.static_range(CHUNK_LEVELS):
        is_joining = ((i >> level) == (j >> level) + 1) & ((j >> level) % 2 == 0)
        joined = tl.dot(tl.where(is_joining, overlap, 0.0), inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, joined, input_precision=PRECISION)

    carried = tl.exp(so_far)[:, None]
    error = v - carried * tl.dot(k, state, input_precision=PRECISION)
    update = tl.dot(inverse, beta[:, None] * error, input_precision=PRECISION)
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * between
    out = carried * tl.dot(q, state, input_precision=PRECISION)
    out = tl.dot(scores, update, out, input_precision=PRECISION)
    faded = tl.trans(k * tl.exp(in_all - so_far)[:, None])
    return tl.dot(faded, update, state * tl.exp(in_all), input_precision=PRECISION), out


@triton.jit
def _recur(
    mixed: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    stops: tl.tensor,
    targets: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    FLOATS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes some columns of one value head's state through one span."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    HEAD_CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    at, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    if (at == end) | ((end - at > SHORT_SPAN) != IS_CHUNKED):
        return
    head, dims = tl.program_id(1), tl.arange(0, KEY_BLOCK)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_dim, is_column = dims < KEY_DIM, columns < VALUE_DIM
    in_slot = states + head // GROUP * FLOATS + (TAPS - 1) * HEAD_CHANNELS
    in_slot += (head % GROUP * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    in_state, source = is_dim[:, None] & is_column[None, :], tl.load(sources + at).to(tl.int64)
    state = tl.load(in_slot + source * (KEY_HEADS * FLOATS), mask=in_state, other=0.0)
    rate, bias = tl.load(rates + head), tl.load(step_bias + head)
    queries = mixed + head // GROUP * KEY_DIM + dims
    keys = queries + KEY_HEADS * KEY_DIM
    values = mixed + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns

    while at < end:
        stop = tl.load(stops + at)
        if IS_CHUNKED:
            token = at.to(tl.int64) + tl.arange(0, CHUNK)
            row, is_real = token[:, None] * (KEY_HEADS * HEAD_CHANNELS), token < stop
            is_key, is_value = is_real[:, None] & is_dim, is_real[:, None] & is_column
            q = tl.load(queries[None, :] + row, mask=is_key, other=0.0)
            k = tl.load(keys[None, :] + row, mask=is_key, other=0.0)
            v = tl.load(values[None, :] + row, mask=is_value, other=0.0)
            beta, log_decay = _gates(gates + token * 2 * HEADS + head, is_real, rate, bias, HEADS)
            state, o = _advance_chunk(state, q, k, v, beta, log_decay, PRECISION)
            tl.store(out + (token[:, None] * HEADS + head) * VALUE_DIM + columns, o, mask=is_value)
            at = tl.minimum(at + CHUNK, stop)
        else:
            token = at.to(tl.int64)
            row = token * (KEY_HEADS * HEAD_CHANNELS)
            q = tl.load(queries + row, mask=is_dim, other=0.0)[:, None]
            k = tl.load(keys + row, mask=is_dim, other=0.0)[:, None]
            v = tl.load(values + row, mask=is_column, other=0.0)
            beta, log_decay = _gates(gates + token * 2 * HEADS + head, at < end, rate, bias, HEADS)
            state *= tl.exp(log_decay)
            state += k * (beta * (v - tl.sum(state * k, axis=0)))[None, :]
            o = tl.sum(state * q, axis=0)
            tl.store(out + (token * HEADS + head) * VALUE_DIM + columns, o, mask=is_column)
            at += 1
        target = tl.load(targets + at - 1).to(tl.int64)
        if (at == stop) & (target != 0):
            tl.store(in_slot + target * (KEY_HEADS * FLOATS), state, mask=in_state)


@triton.jit
def _norm_and_gate(
    recurred: tl.tensor,
    qkvz: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    at, mask = (token * HEADS + head) * VALUE_DIM + dims, dims < VALUE_DIM
    x = tl.load(recurred + at, mask=mask, other=0.0)
    x *= tl.rsqrt(tl.sum(x * x) / VALUE_DIM + EPS) * tl.load(weight + dims, mask=mask, other=0.0)
    gate = tl.load(qkvz + (token + 1) * ROW - (HEADS - head) * VALUE_DIM + dims, mask=mask)
    tl.store(out + at, x * gate.to(tl.float32) * tl.sigmoid(gate.to(tl.float32)), mask=mask)


def _columns(is_chunked: bool) -> int:
    """Counts those of a head's state that one program holds, as its registers allow."""
    target = current_target()  # None in the interpreter
    return 16 if is_chunked and target and target.arch != 90 else 32


def gated_delta(
    qkvz: Tensor, gates: Tensor, states: Tensor, batch: StateBatch, weights: DeltaWeights
) -> Tensor:
    (tokens, row), (_, key_heads, floats), spans = qkvz.shape, states.shape, len(batch.starts) - 1
    (taps, channels), heads, value_dim = weights.taps.shape, len(weights.rates), len(weights.norm)
    sizes = key_heads, heads // key_heads, weights.key_dim, value_dim, taps, floats
    block = triton.next_power_of_2(max(weights.key_dim, value_dim))
    blocks, all_heads = (triton.next_power_of_2(taps), block), 2 * key_heads + heads
    segments = batch.starts, batch.sources, batch.stops, batch.targets

    mixed = qkvz.new_empty(tokens, channels, dtype=torch.float32)
    _convolve[tokens, all_heads](
        qkvz,
        states,
        batch.sources,
        batch.offsets,
        weights.taps,
        mixed,
        *sizes,
        *blocks,
        num_warps=1,
    )
    _store_inputs[spans, all_heads](qkvz, states, *segments, *sizes, *blocks, num_warps=1)
    recurred, out = (
        mixed.new_empty(tokens, heads * value_dim),
        qkvz.new_empty(tokens, row - channels),
    )
    for is_chunked in (False, True) if tokens > SHORT_SPAN.value else (False,):
        columns = _columns(is_chunked)
        _recur[spans, heads, triton.cdiv(value_dim, columns)](
            *(mixed, gates, states, *segments, weights.rates, weights.step_bias, recurred, *sizes),
            KEY_BLOCK=max(16, triton.next_power_of_2(weights.key_dim)),
            COLUMNS=columns,
            IS_CHUNKED=is_chunked,
            PRECISION="ieee" if qkvz.dtype == torch.float32 else "tf32",
            num_warps=8 if is_chunked else 4,
        )
    _norm_and_gate[tokens, heads](
        recurred, qkvz, weights.norm, out, weights.eps, row, heads, value_dim, block, num_warps=1
    )
    return out

"""The fused row-wise ops between a layer's matrix products. All compute in float32."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.batch import RaggedBatch
from kvrelay_kernels.options import SILU, Activation
from kvrelay_kernels.triton_ops.kv_format import encode, for_kernels


@triton.jit
def _add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + offsets, mask=mask, other=0.0).to(tl.float32)
        rounded = row.to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, mask=mask)
        row = rounded.to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + EPS)
    tl.store(normed + offsets, row * tl.load(weight + columns, mask=mask).to(tl.float32), mask=mask)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    normed = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    block = triton.next_power_of_2(width)
    _add_rms_norm[(rows,)](
        x, residual, weight, normed, total, eps, width, block, num_warps=8 if block > 2048 else 4
    )
    return normed, total


@triton.jit
def _norm_and_rotate(
    source: tl.tensor,
    target: tl.tensor,
    angles: tl.tensor,
    norm_weight: tl.tensor,
    is_wanted: tl.tensor,
    NORM_ROW: tl.constexpr,
    EPS: tl.constexpr,
    PAIRS: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """`source` and `target` are columns of pointers, one to the start of each head.

    The elements past the first `2 * PAIRS` are paired off too, and turned by no angle.
    """
    dims = tl.arange(0, HALF_BLOCK)[None, :]
    in_head = dims < HALF
    mask = is_wanted & in_head
    lows, highs = dims, HALF + dims
    if PAIRS < HALF:
        lows = tl.where(dims < PAIRS, dims, PAIRS + dims)
        highs = tl.where(dims < PAIRS, PAIRS + dims, HALF + dims)
    low = tl.load(source + lows, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(source + highs, mask=mask, other=0.0).to(tl.float32)
    if norm_weight is not None:
        weight = norm_weight + NORM_ROW * 2 * HALF
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / (2 * HALF) + EPS)[:, None]
        low *= scale * tl.load(weight + lows, mask=in_head).to(tl.float32)
        high *= scale * tl.load(weight + highs, mask=in_head).to(tl.float32)
    cos = tl.load(angles + dims, mask=dims < PAIRS, other=1.0)
    sin = tl.load(angles + PAIRS + dims, mask=dims < PAIRS, other=0.0)
    stored: tl.constexpr = target.dtype.element_ty
    tl.store(target + lows, encode(low * cos - high * sin, stored), mask=mask)
    tl.store(target + highs, encode(high * cos + low * sin, stored), mask=mask)


@triton.jit
def _rope_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cos_sin: tl.tensor,
    qk_norm: tl.tensor,
    EPS: tl.constexpr,
    NORMS: tl.constexpr,
    PAIRS: tl.constexpr,
    HALVES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    KV_HEADS_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = qkv + token * (HEADS + HALVES * KV_HEADS) * HEAD_DIM
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * 2 * PAIRS

    head = tl.arange(0, HEADS_BLOCK)[:, None]
    source, target = row + head * HEAD_DIM, queries + (token * HEADS + head) * HEAD_DIM
    _norm_and_rotate(
        source, target, angles, qk_norm, head < HEADS, 0, EPS, PAIRS, HEAD_DIM // 2, HALF_BLOCK
    )

    slot = tl.load(slots + token).to(tl.int64)
    kv_head = tl.arange(0, KV_HEADS_BLOCK)[:, None]
    is_stored = kv_head < tl.where(slot >= 0, KV_HEADS, 0)  # padding stores no head
    key = row + (HEADS + kv_head) * HEAD_DIM
    offset = (slot * KV_HEADS + kv_head) * HEAD_DIM
    _norm_and_rotate(
        key, keys + offset, angles, qk_norm, is_stored, 1, EPS, PAIRS, HEAD_DIM // 2, HALF_BLOCK
    )

    value = key + KV_HEADS * HEAD_DIM
    if NORMS == 3:
        _norm_and_rotate(
            value, values + offset, angles, qk_norm, is_stored, 2, EPS, 0, HEAD_DIM // 2, HALF_BLOCK
        )
    elif HALVES == 2:
        dims = tl.arange(0, 2 * HALF_BLOCK)[None, :]
        mask = is_stored & (dims < HEAD_DIM)
        stored = encode(tl.load(value + dims, mask=mask), values.dtype.element_ty)
        tl.store(values + offset + dims, stored, mask=mask)


def rope_and_store(
    qkv: Tensor, kv: Tensor, batch: RaggedBatch, cos_sin: Tensor, qk_norm: Tensor | None, eps: float
) -> Tensor:
    kv_heads, head_dim = kv.shape[3:]
    heads = qkv.shape[1] - len(kv) * kv_heads
    queries = qkv.new_empty(len(qkv), heads, head_dim)
    _rope_and_store[(len(qkv),)](
        qkv,
        queries,
        for_kernels(kv)[0],
        for_kernels(kv)[-1],
        batch.positions,
        batch.slots,
        cos_sin,
        qk_norm,
        EPS=eps,
        NORMS=0 if qk_norm is None else len(qk_norm),
        PAIRS=cos_sin.shape[2],
        HALVES=len(kv),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        HEADS_BLOCK=triton.next_power_of_2(heads),
        KV_HEADS_BLOCK=triton.next_power_of_2(kv_heads),
        HALF_BLOCK=triton.next_power_of_2(head_dim // 2),
        num_warps=16 if heads * head_dim > 16384 else 4,
    )
    return queries


@triton.jit
def _activate(
    gate_up: tl.tensor,
    out: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gates = gate_up + row * 2 * WIDTH + columns
    gate = tl.load(gates, mask=mask).to(tl.float32)
    up = tl.load(gates + WIDTH, mask=mask).to(tl.float32)
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT)
    opening = 1 / (1 + tl.exp(-gate * (SLOPE + CUBIC * gate * gate)))
    tl.store(out + row * WIDTH + columns, gate * opening * (up + SHIFT), mask=mask)


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    rows, width, block = len(gate_up), gate_up.shape[1] // 2, 1024
    out, (slope, cubic, limit, shift) = gate_up.new_empty(rows, width), activation
    constants = slope, cubic, None if math.isinf(limit) else limit, shift
    _activate[rows, triton.cdiv(width, block)](gate_up, out, *constants, width, block)
    return out


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    return activate(gate_up, SILU)

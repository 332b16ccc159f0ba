"""Flash attention over paged KV, for a ragged batch.

A program takes one tile and one KV head. A tile's rows are (token, head of the group) pairs laid
end to end, so a key is read once for the whole group, whatever the group's size. When there are
too few tiles to fill the GPU, each tile's keys are split between programs and merged afterwards.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels import batch as layout
from kvrelay_kernels.batch import LONG_TILE_ROWS, SHORT_TILE_ROWS, RaggedBatch
from kvrelay_kernels.triton_ops.kv_format import decode, for_kernels

PROGRAMS_TO_FILL_GPU = 256
MAX_SPLITS = 16

TILE_FIELDS = tl.constexpr(layout.TILE_FIELDS)
# Finite, so that a row whose keys are all masked gives zeros and not NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _tile_rows(
    tile: tl.tensor,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's token within its sequence, its index among [tokens, heads], and if it is real."""
    rows = tl.load(tile + 4) + tl.arange(0, ROWS)
    token = rows // GROUP
    head = tl.program_id(1) * GROUP + rows % GROUP
    index = (tl.load(tile) + token).to(tl.int64) * (KV_HEADS * GROUP) + head
    return token, index, token < tl.load(tile + 1)


@triton.jit
def _partial_rows(
    split: tl.tensor, num_splits: tl.tensor, ROWS: tl.constexpr, KV_HEADS: tl.constexpr
) -> tl.tensor:
    program = (tl.program_id(0) * KV_HEADS + tl.program_id(1)) * num_splits + split
    return program * ROWS + tl.arange(0, ROWS)


@triton.jit(do_not_specialize=["num_splits"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    num_splits: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Writes the output or, when given `log_sums`, this split's partial output."""
    tile = tiles + tl.program_id(0) * TILE_FIELDS
    query_len = tl.load(tile + 1)
    if query_len == 0:
        return
    kv_len = tl.load(tile + 2)
    page_table = pages + tl.load(tile + 3)
    token, index, is_real = _tile_rows(tile, ROWS, GROUP, KV_HEADS)
    position = kv_len - query_len + token
    dims = tl.arange(0, DIMS)[None, :]
    row_mask = is_real[:, None] & (dims < HEAD_DIM)
    query = tl.load(queries + index[:, None] * HEAD_DIM + dims, mask=row_mask, other=0.0)

    begin = 0
    end = tl.minimum(tl.max(position) + 1, kv_len)
    if WINDOW is not None:
        begin = tl.maximum(tl.min(position) - WINDOW + 1, 0) // KEYS * KEYS
    if log_sums is not None:
        share = tl.cdiv(end - begin, num_splits * KEYS) * KEYS
        begin += tl.program_id(2) * share
        end = tl.minimum(end, begin + share)

    peak = tl.full([ROWS], NO_SCORE, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, DIMS], tl.float32)
    for start in range(begin, end, KEYS):
        key_position = start + tl.arange(0, KEYS)
        in_range = key_position < end
        page = tl.load(page_table + key_position // PAGE_SIZE, mask=in_range, other=0)
        slot = page.to(tl.int64) * PAGE_SIZE + key_position % PAGE_SIZE
        offsets = (slot * KV_HEADS + tl.program_id(1))[:, None] * HEAD_DIM + dims
        key_mask = in_range[:, None] & (dims < HEAD_DIM)
        key = decode(tl.load(keys + offsets, mask=key_mask, other=0), query.dtype)
        value = decode(tl.load(values + offsets, mask=key_mask, other=0), query.dtype)

        distance = position[:, None] - key_position[None, :]
        visible = distance >= 0
        if WINDOW is not None:
            visible &= distance < WINDOW
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * SCALE
        scores = tl.where(visible, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, axis=1)
        weighted = tl.dot(
            weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee"
        )
        peak = new_peak

    total = tl.where(total > 0, total, 1.0)
    if log_sums is not None:
        index = _partial_rows(tl.program_id(2), num_splits, ROWS, KV_HEADS)
        tl.store(log_sums + index, peak + tl.log2(total), mask=is_real)
    tl.store(out + index[:, None] * HEAD_DIM + dims, weighted / total[:, None], mask=row_mask)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits(
    partials: tl.tensor,
    log_sums: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    num_splits: tl.tensor,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * TILE_FIELDS
    if tl.load(tile + 1) == 0:
        return
    _, index, is_real = _tile_rows(tile, ROWS, GROUP, KV_HEADS)
    dims = tl.arange(0, DIMS)[None, :]
    row_mask = is_real[:, None] & (dims < HEAD_DIM)

    peak = tl.full([ROWS], NO_SCORE, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    merged = tl.zeros([ROWS, DIMS], tl.float32)
    for split in range(num_splits):
        rows = _partial_rows(split, num_splits, ROWS, KV_HEADS)
        log_sum = tl.load(log_sums + rows, mask=is_real, other=0.0)
        partial = tl.load(partials + rows[:, None] * HEAD_DIM + dims, mask=row_mask, other=0.0)
        new_peak = tl.maximum(peak, log_sum)
        decay, weight = tl.exp2(peak - new_peak), tl.exp2(log_sum - new_peak)
        total = total * decay + weight
        merged = merged * decay[:, None] + partial * weight[:, None]
        peak = new_peak
    tl.store(out + index[:, None] * HEAD_DIM + dims, merged / total[:, None], mask=row_mask)


def paged_attention(queries: Tensor, kv: Tensor, batch: RaggedBatch, window: int | None) -> Tensor:
    _, _, page_size, kv_heads, head_dim = kv.shape
    out = torch.empty_like(queries)
    for tiles, rows in ((batch.short_tiles, SHORT_TILE_ROWS), (batch.long_tiles, LONG_TILE_ROWS)):
        if len(tiles) == 0:
            continue
        shape = {
            "ROWS": rows,
            "GROUP": queries.shape[1] // kv_heads,
            "KV_HEADS": kv_heads,
            "HEAD_DIM": head_dim,
            "DIMS": max(16, triton.next_power_of_2(head_dim)),
            "num_warps": 8 if rows == LONG_TILE_ROWS else 4,
        }
        # It depends on shapes alone, as all that a graph captures must.
        num_splits = max(1, min(MAX_SPLITS, PROGRAMS_TO_FILL_GPU // (len(tiles) * kv_heads)))
        target, log_sums = out, None
        if num_splits > 1:
            log_sums = out.new_empty(len(tiles) * kv_heads * num_splits * rows, dtype=torch.float32)
            target = log_sums.new_empty(len(log_sums), head_dim)
        _attend[len(tiles), kv_heads, num_splits](
            queries,
            *for_kernels(kv),
            batch.pages,
            tiles,
            target,
            log_sums,
            num_splits,
            SCALE=math.log2(math.e) / math.sqrt(head_dim),
            WINDOW=window,
            PAGE_SIZE=page_size,
            KEYS=64 if queries.element_size() == 2 else 32,
            num_stages=3,
            **shape,
        )
        if log_sums is not None:
            _merge_splits[len(tiles), kv_heads](target, log_sums, tiles, out, num_splits, **shape)
    return out

"""Flash attention over paged KV, for a ragged batch that `kvrelay_kernels.tiles` has divided.

A program takes one tile and one KV head. A tile's rows are (token, head of the group) pairs laid
end to end, so a key is read once for the whole group, whatever the group's size. Which tiles share
or split their keys is data, so a model has three kernels: short tiles, long tiles and the merge.

With a latent, a key is `REST` elements and then its own value. The value's part is read once, and
the rest is a product of its own, since a block's width must be a power of two.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels import tiles as layout
from kvrelay_kernels.batch import RaggedBatch
from kvrelay_kernels.options import USUAL_ATTENTION, AttentionOptions
from kvrelay_kernels.tiles import LONG_TILE_ROWS, SHORT_TILE_ROWS
from kvrelay_kernels.triton_ops.expand_kv import for_long_tiles
from kvrelay_kernels.triton_ops.kv_format import decode, for_kernels
from kvrelay_kernels.triton_ops.tile_table import Tunings, tunings_for

# A program of the merge takes this many of a token's heads, and this many splits at a time.
MERGED_HEADS = 4
MAX_SPLITS = 8

TILE_FIELDS = tl.constexpr(layout.TILE_FIELDS)
RANGE_FIELDS = tl.constexpr(layout.RANGE_FIELDS)
WHOLE = tl.constexpr(layout.WHOLE)
# Finite, so that a row whose keys are all masked gives zeros and not NaN.
NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _tile_rows(
    query_start: tl.tensor,
    query_len: tl.tensor,
    first_row: tl.tensor,
    members: tl.tensor,
    kv_head: tl.tensor,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns each row's token, its head, and if it is real. Padding repeats the last token."""
    rows = first_row + tl.arange(0, ROWS)
    at = query_start + tl.minimum(rows // GROUP, query_len - 1)
    token = tl.load(members + ~at, mask=at < 0, other=at).to(tl.int64)
    return token, kv_head * GROUP + rows % GROUP, rows // GROUP < query_len


@triton.jit
def _find_pages(
    page_table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """The page of each key from `start` on, or their one page where a page holds them all."""
    if PAGE_SIZE % KEYS != 0:
        start += tl.arange(0, KEYS)
    return tl.load(page_table + tl.cast(start, tl.uint32) // PAGE_SIZE, mask=start < end, other=0)


@triton.jit
def _accumulate(
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    query: tl.tensor,
    query_rest: tl.tensor,
    position: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    IS_MASKED: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    HIDES_FIRST_KEY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    REST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds keys to a running softmax. Unless masked, they fill whole blocks before every row."""
    lanes, dims = tl.arange(0, KEYS), tl.arange(0, query.shape[1])[None, :]
    # Pages are found a turn early. Else Triton spends half of the pipeline's depth on them.
    page = _find_pages(page_table, begin, end, PAGE_SIZE, KEYS)
    for start in range(begin, end, KEYS):
        key_position = start + lanes
        if PAGE_SIZE % KEYS == 0:
            first = (page.to(tl.int64) * PAGE_SIZE + start % PAGE_SIZE) * SLOT_SIZE
            offsets = lanes[:, None] * SLOT_SIZE + dims
        else:
            slot = page.to(tl.int64) * PAGE_SIZE + key_position.to(tl.uint32) % PAGE_SIZE
            first, offsets = slot[:, None] * SLOT_SIZE, dims
        page = _find_pages(page_table, start + KEYS, end, PAGE_SIZE, KEYS)
        is_read = dims < HEAD_DIM
        if IS_MASKED:
            is_read &= key_position[:, None] < end
        key = decode(tl.load(keys + REST + first + offsets, mask=is_read, other=0), query.dtype)
        if REST:
            value = key
        else:
            value = decode(tl.load(values + first + offsets, mask=is_read, other=0), query.dtype)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if REST:
            rest_dims = tl.arange(0, query_rest.shape[1])[None, :]
            starts = first + lanes[:, None] * (SLOT_SIZE if PAGE_SIZE % KEYS == 0 else 0)
            is_rest_read = (rest_dims < REST) & (key_position[:, None] < end)
            rest = decode(tl.load(keys + starts + rest_dims, mask=is_rest_read, other=0), key.dtype)
            scores = tl.dot(query_rest, tl.trans(rest), scores, input_precision="ieee")
        if IS_MASKED:
            last_seen = tl.minimum(position, end - 1)
            scores = tl.where(key_position[None, :] <= last_seen[:, None], scores, -float("inf"))
        if WINDOW is not None:
            is_recent = key_position[None, :] > position[:, None] - WINDOW
            scores = tl.where(is_recent, scores, -float("inf"))
        if HIDES_FIRST_KEY:
            is_shown = (key_position[None, :] > 0) | (position[:, None] == 0)
            scores = tl.where(is_shown, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * SCALE)
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        total = total * decay + tl.sum(weights, axis=1)
        weighted = tl.dot(
            weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee"
        )
        peak = new_peak
    return peak, total, weighted


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,
    ranges: tl.tensor,
    members: tl.tensor,
    positions: tl.tensor,
    partial_starts: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    HIDES_FIRST_KEY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    REST: tl.constexpr,
    REST_DIMS: tl.constexpr,
) -> None:
    # The grid has one axis, because CUDA's other two end at 65,535 and a step may have more tiles.
    kv_head, part = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS % PARTS
    tile_index = tl.program_id(0) // (KV_HEADS * PARTS)
    tile, key_range = tiles + tile_index * TILE_FIELDS, ranges + tile_index * RANGE_FIELDS
    query_start, query_len, kv_len = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    page_table, first_row = pages + tl.load(tile + 3), tl.load(tile + 4) + part * ROWS
    begin, end, partial = tl.load(key_range), tl.load(key_range + 1), tl.load(key_range + 2)
    if query_len == 0:
        return

    token, head, is_real = _tile_rows(
        query_start, query_len, first_row, members, kv_head, ROWS, GROUP
    )
    position = kv_len - query_len + (first_row + tl.arange(0, ROWS)) // GROUP
    if WINDOW is not None or HIDES_FIRST_KEY:
        position = tl.load(positions + token)  # a shared tile's tokens each have their own
    if WINDOW is not None:
        begin += tl.maximum(tl.min(position) - WINDOW + 1 - begin, 0) // KEYS * KEYS
    dims = tl.arange(0, DIMS)[None, :]
    starts = queries + (token * (KV_HEADS * GROUP) + head)[:, None] * (REST + HEAD_DIM)
    query = tl.load(starts + REST + dims, mask=is_real[:, None] & (dims < HEAD_DIM), other=0.0)
    query_rest = None
    if REST:
        rest_dims = tl.arange(0, REST_DIMS)[None, :]
        is_read = is_real[:, None] & (rest_dims < REST)
        query_rest = tl.load(starts + rest_dims, mask=is_read, other=0.0)

    peak = tl.full([ROWS], NO_SCORE, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, DIMS], tl.float32)
    # Masks would hold up a long tile's tensor cores, so only its diagonal has them. Short tiles
    # wait for memory and float32 for its products; one loop keeps their loads from pausing.
    for is_masked in tl.static_range(0 if ROWS >= 64 and query.dtype != tl.float32 else 1, 2):
        stop = end
        if not is_masked:
            seen_by_all = tl.minimum(end, kv_len - query_len + first_row // GROUP + 1)
            stop = begin + tl.maximum(seen_by_all - begin, 0) // KEYS * KEYS
        peak, total, weighted = _accumulate(
            peak,
            total,
            weighted,
            query,
            query_rest,
            position,
            keys + kv_head * (REST + HEAD_DIM),
            values + kv_head * HEAD_DIM,
            page_table,
            begin,
            stop,
            is_masked,
            SCALE,
            WINDOW,
            HIDES_FIRST_KEY,
            PAGE_SIZE,
            KEYS,
            KV_HEADS * (REST + HEAD_DIM),
            HEAD_DIM,
            REST,
        )
        begin = stop

    total = tl.where(total > 0, total, 1.0)
    weighted *= (1 / total)[:, None]
    # Read again, so that the compiler does not hold the rows in registers all through the loops.
    first_row = tl.load(tile + 4, volatile=True) + part * ROWS
    token, head, is_real = _tile_rows(
        query_start, query_len, first_row, members, kv_head, ROWS, GROUP
    )
    row_mask = is_real[:, None] & (dims < HEAD_DIM)
    if partial == WHOLE:
        index = token * (KV_HEADS * GROUP) + head
        if sinks is not None:
            weighted *= (total / (total + tl.exp2(tl.load(sinks + head) * LOG2_E - peak)))[:, None]
        tl.store(out + index[:, None] * HEAD_DIM + dims, weighted, mask=row_mask)
    else:
        index = (tl.load(partial_starts + token) + partial).to(tl.int64) * (KV_HEADS * GROUP) + head
        tl.store(log_sums + index, peak + tl.log2(total), mask=is_real)
        tl.store(partials + index[:, None] * HEAD_DIM + dims, weighted, mask=row_mask)


@triton.jit
def _merge_splits(
    partial_starts: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    SPLITS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Blocks are [splits, heads, dims]. A token with no partial results has its output already."""
    token = tl.program_id(0).to(tl.int64)
    begin, end = tl.load(partial_starts + token), tl.load(partial_starts + token + 1)
    if begin == end:
        return
    head = tl.program_id(1) * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)[None, :, None]
    dims = tl.arange(0, DIMS)[None, None, :]

    peak = tl.full([1, HEADS_BLOCK, 1], NO_SCORE, tl.float32)
    total = tl.zeros([1, HEADS_BLOCK, 1], tl.float32)
    merged = tl.zeros([1, HEADS_BLOCK, DIMS], tl.float32)
    for start in range(begin, end, SPLITS):
        split = start + tl.arange(0, SPLITS)[:, None, None]
        index, is_real = split.to(tl.int64) * HEADS + head, (split < end) & (head < HEADS)
        log_sum = tl.load(log_sums + index, mask=is_real, other=NO_SCORE)
        mask = is_real & (dims < HEAD_DIM)
        partial = tl.load(partials + index * HEAD_DIM + dims, mask=mask, other=0.0)
        new_peak = tl.maximum(peak, tl.max(log_sum, axis=0, keep_dims=True))
        decay, weight = tl.exp2(peak - new_peak), tl.exp2(log_sum - new_peak)
        total = total * decay + tl.sum(weight, axis=0, keep_dims=True)
        merged = merged * decay + tl.sum(partial * weight, axis=0, keep_dims=True)
        peak = new_peak
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head, mask=head < HEADS, other=0.0) * LOG2_E - peak)
    target = out + (token * HEADS + head) * HEAD_DIM + dims
    tl.store(target, merged / total, mask=(head < HEADS) & (dims < HEAD_DIM))


def paged_attention(
    queries: Tensor,
    kv: Tensor,
    batch: RaggedBatch,
    window: int | None,
    tunings: Tunings | None = None,
    *,
    options: AttentionOptions = USUAL_ATTENTION,
) -> Tensor:
    """`tunings` stands in for this GPU's row of the tile table."""
    num_tokens, heads, key_dim = queries.shape
    head_dim = options.value_dim or key_dim
    _, _, page_size, kv_heads, _ = kv.shape
    tunings = tunings or tunings_for(queries.element_size(), head_dim)
    sizes = {"HEAD_DIM": head_dim, "DIMS": max(16, triton.next_power_of_2(head_dim))}
    out = queries.new_empty(num_tokens, heads, head_dim)
    log_sums = out.new_empty(batch.max_partials, heads, dtype=torch.float32)
    partials = log_sums.new_empty(*log_sums.shape, head_dim)
    results = batch.partial_starts, partials, log_sums, out, options.sinks
    for tiles, ranges, rows, tuning in (
        (batch.long_tiles, batch.long_ranges, LONG_TILE_ROWS, tunings.long),
        (batch.short_tiles, batch.short_ranges, SHORT_TILE_ROWS, tunings.short),
    ):
        if len(tiles) == 0:
            continue
        is_long = rows == LONG_TILE_ROWS
        source, pages = for_long_tiles(kv, batch, queries.dtype) if is_long else (kv, batch.pages)
        _attend[(len(tiles) * tuning.parts * kv_heads,)](
            queries,
            for_kernels(source)[0],
            for_kernels(source)[-1],
            pages,
            tiles,
            ranges,
            batch.members,
            batch.positions,
            *results,
            SCALE=math.log2(math.e) * (options.scale or key_dim**-0.5),
            WINDOW=window,
            HIDES_FIRST_KEY=options.hides_first_key,
            PAGE_SIZE=page_size,
            KEYS=tuning.keys,
            ROWS=rows // tuning.parts,
            PARTS=tuning.parts,
            GROUP=heads // kv_heads,
            KV_HEADS=kv_heads,
            REST=key_dim - head_dim,
            REST_DIMS=max(16, triton.next_power_of_2(key_dim - head_dim)),
            num_warps=tuning.warps,
            num_stages=tuning.stages,
            enable_fp_fusion=True,
            **sizes,
        )
    # An empty grid runs nothing but still compiles, so that any warm-up step covers the merge.
    grid = num_tokens if batch.max_partials else 0, triton.cdiv(heads, MERGED_HEADS)
    _merge_splits[grid](*results, triton.next_power_of_2(MAX_SPLITS), MERGED_HEADS, heads, **sizes)
    return out

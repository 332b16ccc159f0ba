"""Low-rank adapters, as two launches: one shrinks each tile to its rank, and one expands it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels import lora
from kvrelay_kernels.lora import LoraWeights

TILE_TOKENS = tl.constexpr(lora.TILE_TOKENS)
# A small step has few tiles, so each one's inputs are divided among this many programs.
SPLITS = tl.constexpr(8)
INPUTS_BLOCK = OUTPUTS_BLOCK = tl.constexpr(64)


@triton.jit
def _find_tile(
    tiles: tl.tensor, ranks: tl.tensor, PARTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's slot, its part's rank, and a column of its tokens."""
    tile = tiles + tl.program_id(0) * (1 + TILE_TOKENS)
    slot = tl.load(tile).to(tl.int64)
    rank = tl.load(ranks + slot * PARTS + tl.program_id(1), mask=slot >= 0, other=0)
    return slot, rank, tl.load(tile + 1 + tl.arange(0, TILE_TOKENS)).to(tl.int64)[:, None]


@triton.jit
def _shrink(
    x: tl.tensor,
    down: tl.tensor,
    low: tl.tensor,
    tiles: tl.tensor,
    ranks: tl.tensor,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    slot, rank, tokens = _find_tile(tiles, ranks, PARTS)
    if rank == 0:
        return
    part, split, columns = tl.program_id(1), tl.program_id(2), tl.arange(0, RANK_BLOCK)[None, :]
    matrix = down + (slot * PARTS + part) * INPUTS * MAX_RANK + columns
    total = tl.zeros([TILE_TOKENS, RANK_BLOCK], tl.float32)
    for start in range(split * INPUTS_BLOCK, INPUTS, SPLITS * INPUTS_BLOCK):
        at = start + tl.arange(0, INPUTS_BLOCK)
        is_read = (tokens >= 0) & (at[None, :] < INPUTS)
        rows = tl.load(x + tokens * INPUTS + at[None, :], mask=is_read, other=0.0)
        is_read = (at[:, None] < INPUTS) & (columns < rank)
        weights = tl.load(matrix + at[:, None] * MAX_RANK, mask=is_read, other=0.0)
        total = tl.dot(rows, weights.to(rows.dtype), total, input_precision="ieee")
    target = low + ((tokens * PARTS + part) * SPLITS + split) * RANK_BLOCK + columns
    tl.store(target, total, mask=tokens >= 0)


@triton.jit
def _expand(
    low: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    tiles: tl.tensor,
    ranks: tl.tensor,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    UP_STRIDE: tl.constexpr,
) -> None:
    slot, rank, tokens = _find_tile(tiles, ranks, PARTS)
    part = tl.program_id(1)
    start, end = (
        tl.load(bounds + part) + tl.program_id(2) * OUTPUTS_BLOCK,
        tl.load(bounds + part + 1),
    )
    if (rank == 0) | (start >= end):
        return
    at, columns = tl.arange(0, RANK_BLOCK), start + tl.arange(0, OUTPUTS_BLOCK)[None, :]
    shrunk = tl.zeros([TILE_TOKENS, RANK_BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        source = low + ((tokens * PARTS + part) * SPLITS + split) * RANK_BLOCK + at[None, :]
        shrunk += tl.load(source, mask=tokens >= 0, other=0.0)
    matrix = up + (slot * MAX_RANK + at[:, None]) * UP_STRIDE + columns
    weights = tl.load(matrix, mask=(at[:, None] < rank) & (columns < end), other=0.0)
    target, mask = out + tokens * OUTPUTS + columns, (tokens >= 0) & (columns < end)
    before = tl.load(target, mask=mask, other=0.0)
    factors = shrunk.to(before.dtype), weights.to(before.dtype)
    added = tl.dot(factors[0], factors[1], before.to(tl.float32), input_precision="ieee")
    tl.store(target, added, mask=mask)


def add_lora(x: Tensor, out: Tensor, weights: LoraWeights, tiles: Tensor) -> None:
    _, parts, inputs, max_rank = weights.down.shape
    sizes = parts, max_rank, triton.next_power_of_2(max_rank)
    low = x.new_empty(len(x), parts, SPLITS.value, sizes[-1], dtype=torch.float32)
    _shrink[len(tiles), parts, SPLITS.value](
        x, weights.down, low, tiles, weights.ranks, *sizes, inputs
    )
    strides = out.shape[1], weights.up.shape[2]
    _expand[len(tiles), parts, triton.cdiv(weights.widest, OUTPUTS_BLOCK.value)](
        low, weights.up, out, weights.bounds, tiles, weights.ranks, *sizes, *strides
    )

"""One GEMM for dense layers and experts, which dequantizes its weights in registers.

It computes the transposed product, so the weights are the tensor cores' left operand: the only one
that Hopper takes from registers, and the one whose 64 rows a small batch could not fill.
No sum uses an atomic, so equal inputs give equal bits.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.matrix import BLOCK_WORDS, STEP_INPUTS, Format, PackedWeight
from kvrelay_kernels.triton_ops.codes import dequantize, float_scale, load_group
from kvrelay_kernels.triton_ops.expand_weights import expanded_matmul
from kvrelay_kernels.triton_ops.tile_table import has_tensor_memory

WORDS, STEP = tl.constexpr(BLOCK_WORDS), tl.constexpr(STEP_INPUTS)


class Tile(NamedTuple):
    rows: int
    stages: int
    programs: int  # the inputs are split until there are about this many


# Few rows wait for memory, so they want many programs, each with many loads in flight. Many rows
# wait for arithmetic, and want each weight dequantized seldom.
TILES = Tile(16, 5, 528), Tile(64, 4, 264), Tile(128, 3, 264)
# With fewer than 32 outputs to a warp, the compiler sends the weights through shared memory.
TILE_OUTPUTS, WARPS = 128, 4
MIN_STEPS_IN_SPLIT = 4
# Float32 has no tensor cores to feed, and a deeper pipeline would not fit 99 KiB of shared memory.
FLOAT32_TILES = (Tile(16, 3, 528),)
# From here on, expanding the weights once is predicted to cost less than doing so for each tile.
MIN_ROWS_TO_EXPAND = 512


def tiles_for(dtype: torch.dtype, format: Format) -> tuple[Tile, ...]:
    """Returns the tiles that fit this GPU, from the fewest rows to the most."""
    if dtype == torch.float32:
        return FLOAT32_TILES
    # On sm_100 a step's four products each hold their sums in tensor memory. With 128 rows,
    # Triton 3.6 asks for 528 of its 512 columns.
    return TILES[:-1] if has_tensor_memory() and format != "plain" else TILES


class Routes(NamedTuple):
    """Routes list each expert's pairs. Pair `choice * tokens + token` is a token's choice."""

    pairs: Tensor  # int32 [experts, tokens]: each expert's, in order
    counts: Tensor  # int32 [experts]
    shares: Tensor  # float32 [top_k, tokens]: each pair's part in its token's output


@triton.jit
def _expert_tile(
    counts: tl.tensor, EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, first place in its pairs, and their count: 0 past the last tile."""
    index = tl.arange(0, EXPERTS_BLOCK)
    count = tl.load(counts + index, mask=index < EXPERTS, other=0)
    tiles = tl.cdiv(count, ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32))
    first = (tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS
    return expert, first, tl.sum(tl.where(index == expert, count, 0))


@triton.jit(do_not_specialize=["num_tokens", "num_rows", "num_x_rows"])
def _gemm(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bases: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    num_x_rows: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS_BLOCK: tl.constexpr,
) -> None:
    """Writes a tile of `out` or, when the inputs are split, of this split's `partials`."""
    if pairs is None:
        expert = 0
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        is_real = rows < num_rows
    else:
        expert, first, count = _expert_tile(counts, EXPERTS, EXPERTS_BLOCK, ROWS)
        if count == 0:
            return
        expert = expert.to(tl.int64)
        places = first + tl.arange(0, ROWS)
        is_real = places < count
        rows = tl.load(pairs + expert * num_tokens + places, mask=is_real, other=0)
    x_rows = x + (rows % num_x_rows).to(tl.int64)[None, :] * INPUTS
    stored = tl.program_id(1) * OUTPUTS_BLOCK + tl.arange(0, OUTPUTS_BLOCK)
    # Outputs past the end wrap around, so that loads need no mask.
    outputs = stored if OUTPUTS % OUTPUTS_BLOCK == 0 else stored % OUTPUTS

    split, num_splits = tl.program_id(2), tl.num_programs(2)
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    begin, end = split * STEPS // num_splits, (split + 1) * STEPS // num_splits
    total = tl.zeros([OUTPUTS_BLOCK, ROWS], tl.float32)
    if FORMAT == "plain":
        for step in range(begin, end):
            inputs = step * STEP + tl.arange(0, STEP)
            in_range = inputs < INPUTS
            sources = values + (expert * OUTPUTS + outputs)[:, None] * INPUTS + inputs[None, :]
            weights = tl.load(sources, mask=in_range[None, :], other=0.0)
            mask = in_range[:, None] & is_real[None, :]
            activations = tl.load(x_rows + inputs[:, None], mask=mask, other=0.0)
            total = tl.dot(weights, activations, total, input_precision="ieee")
    else:
        DTYPE: tl.constexpr = x.dtype.element_ty
        FIELDS: tl.constexpr = 2 if FORMAT == "fp8" or FORMAT == "int8" else 4
        BLOCKS: tl.constexpr = STEP // (FIELDS * WORDS)  # in a step
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        RUN: tl.constexpr = min(GROUP & -GROUP, STEP)  # inputs that are sure to share a group
        first_words = (expert * STEPS * BLOCKS * OUTPUTS + outputs) * (WORDS // 2)
        first_block = values + first_words[:, None] + tl.arange(0, WORDS // 2)[None, :]
        base = None if bases is None else tl.load(bases + expert).to(tl.int32)
        group = expert * GROUPS + begin * STEP // GROUP
        next_scale, next_zero = load_group(scales, zeros, base, group, outputs, OUTPUTS)
        for step in range(begin, end):
            for part in tl.static_range(STEP // WORDS):
                start = step * STEP + part * WORDS
                if part * WORDS % RUN == 0:
                    scale = float_scale(next_scale, base, outputs, FORMAT, DTYPE)[:, None]
                    zero = next_zero[:, None]
                    # The compiler pipelines only wide loads, so these are asked for a run ahead.
                    group = expert * GROUPS + tl.minimum((start + RUN) // GROUP, GROUPS - 1)
                    next_scale, next_zero = load_group(scales, zeros, base, group, outputs, OUTPUTS)
                if part % FIELDS == 0:
                    block = step * BLOCKS + part // FIELDS
                    words = tl.load(first_block + block * (OUTPUTS * WORDS // 2))
                weights = dequantize(words, scale, zero, part % FIELDS, FORMAT)
                inputs = start + tl.arange(0, WORDS)[:, None]
                mask = (inputs < INPUTS) & is_real[None, :]
                activations = tl.load(x_rows + inputs, mask=mask, other=0.0)
                total = tl.dot(weights.to(DTYPE), activations, total, input_precision="ieee")

    if factors is not None:
        total *= tl.load(factors + expert * OUTPUTS + outputs)[:, None]
    if bias is not None:
        added = tl.load(bias + expert * OUTPUTS + outputs).to(tl.float32)
        total += tl.where(split == 0, added, 0.0)[:, None]
    if shares is not None:
        total *= tl.load(shares + rows, mask=is_real, other=0.0)[None, :]
    targets = (split * num_rows + rows).to(tl.int64)[None, :] * OUTPUTS + stored[:, None]
    mask = is_real[None, :] & (stored < OUTPUTS)[:, None]
    if num_splits == 1:
        tl.store(out + targets, total, mask=mask)
    else:
        tl.store(partials + targets, total, mask=mask)


@triton.jit(do_not_specialize=["num_parts", "size"])
def _sum_parts(
    parts: tl.tensor, out: tl.tensor, num_parts: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sources = parts + index
    total = tl.zeros([BLOCK], tl.float32)
    for _ in tl.range(num_parts, loop_unroll_factor=4):
        total += tl.load(sources, mask=index < size, other=0.0).to(tl.float32)
        sources += size
    tl.store(out + index, total, mask=index < size)


def gemm(
    x: Tensor,
    matrix: PackedWeight,
    routes: Routes | None = None,
    *,
    mix: bool = False,
    bias: Tensor | None = None,
) -> Tensor:
    """With `routes`, gives a row for each pair, from `x`'s row for that pair or for its token.

    `bias` is `[experts, outputs]`. `mix` then sums each token's pairs by their shares. Launches
    depend on shapes alone.
    """
    matrix.check(x)
    experts, outputs, inputs = matrix.shape
    tokens, rows = (routes.pairs.shape[1], routes.shares.numel()) if routes else (len(x), len(x))
    tiles = tiles_for(x.dtype, matrix.format)
    tile = next((each for each in tiles if rows <= each.rows * experts), tiles[-1])
    # Each expert that is chosen may end on a tile that it does not fill.
    num_tiles = min(rows, (rows + experts * (tile.rows - 1)) // tile.rows)
    num_blocks = triton.cdiv(outputs, TILE_OUTPUTS)
    most_splits = inputs // (STEP_INPUTS * MIN_STEPS_IN_SPLIT)
    splits = max(1, min(most_splits, tile.programs // (num_tiles * num_blocks)))
    would_round_to_tf32 = x.dtype == torch.float32 and has_tensor_memory()

    out = x.new_empty(rows, outputs)
    partials = x.new_empty((splits, rows, outputs) if splits > 1 else 1, dtype=torch.float32)
    _gemm[num_tiles, num_blocks, splits](
        x,
        matrix.values if matrix.format == "plain" else matrix.values.view(torch.int32),
        matrix.scales,
        matrix.zeros,
        matrix.bases,
        matrix.factors,
        bias,
        routes and routes.pairs,
        routes and routes.counts,
        routes.shares if routes and mix else None,
        out,
        partials,
        tokens,
        rows,
        len(x),
        FORMAT=matrix.format,
        GROUP=matrix.group_size,
        EXPERTS=experts,
        OUTPUTS=outputs,
        INPUTS=inputs,
        EXPERTS_BLOCK=triton.next_power_of_2(experts),
        ROWS=tile.rows,
        OUTPUTS_BLOCK=TILE_OUTPUTS,
        num_stages=tile.stages,
        num_warps=2 if would_round_to_tf32 else WARPS,
    )
    if splits == 1 and not mix:
        return out
    parts, block = partials if splits > 1 else out, 512
    total = x.new_empty(tokens, outputs) if mix else out
    size = total.numel()
    _sum_parts[(triton.cdiv(size, block),)](parts, total, parts.numel() // size, size, block)
    return total


def quantized_matmul(x: Tensor, matrix: PackedWeight) -> Tensor:
    if len(x) >= MIN_ROWS_TO_EXPAND and matrix.format != "plain":
        return expanded_matmul(x, matrix)
    return gemm(x, matrix)


def linear(x: Tensor, matrix: PackedWeight, bias: Tensor | None = None) -> Tensor:
    if matrix.format == "plain":
        return F.linear(x, matrix.values[0], bias)
    product = quantized_matmul(x, matrix)
    return product if bias is None else product.add_(bias)

"""Expands the FP8 pages that long tiles read into the model's dtype, once for a layer.

On sm_90 and sm_100 the tensor cores read keys from shared memory, so a program converts each key
once. On other GPUs every warp converts every key, which would be most of a long tile's work.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import current_target

from kvrelay_kernels import tiles as layout
from kvrelay_kernels.batch import RaggedBatch
from kvrelay_kernels.triton_ops.kv_format import decode, for_kernels

MAX_SCRATCH_BYTES = 256 * 2**20

TILE_FIELDS = tl.constexpr(layout.TILE_FIELDS)
RANGE_FIELDS = tl.constexpr(layout.RANGE_FIELDS)


@triton.jit(do_not_specialize=["num_tiles"])
def _expand_pages(
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,
    ranges: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    new_pages: tl.tensor,
    num_tiles: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    PAGE_ELEMENTS: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one entry of `pages`. An entry that no tile reads may not be a page id."""
    entry = tl.program_id(0)
    is_read = tl.zeros([TILES], tl.int1)
    for first in range(0, num_tiles, TILES):
        tile = tl.minimum(first + tl.arange(0, TILES), num_tiles - 1)
        first_key = (entry - tl.load(tiles + tile * TILE_FIELDS + 3)).to(tl.int64) * PAGE_SIZE
        begin, end = (
            tl.load(ranges + tile * RANGE_FIELDS),
            tl.load(ranges + tile * RANGE_FIELDS + 1),
        )
        is_read |= tl.maximum(first_key, begin) < tl.minimum(first_key + PAGE_SIZE, end)
    if tl.max(is_read.to(tl.int32)) == 0:
        return

    tl.store(new_pages + entry, entry)
    elements = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = elements < PAGE_ELEMENTS
    source = tl.load(pages + entry).to(tl.int64) * PAGE_ELEMENTS + elements
    target = entry.to(tl.int64) * PAGE_ELEMENTS + elements
    DTYPE: tl.constexpr = new_keys.dtype.element_ty
    tl.store(new_keys + target, decode(tl.load(keys + source, mask=mask), DTYPE), mask=mask)
    tl.store(new_values + target, decode(tl.load(values + source, mask=mask), DTYPE), mask=mask)


def for_long_tiles(kv: Tensor, batch: RaggedBatch, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the KV that long tiles should read, and the page ids that go with it.

    `kv` is `[2, pages, page_size, kv_heads, head_dim]`. The expanded copy has a page for each entry
    of `batch.pages`. If that would be too large, the tiles read the pool and convert as they go.
    """
    target = current_target()  # None in the interpreter
    converts_once = target is not None and target.arch // 10 in (9, 10, 11)
    entries, page_elements = len(batch.pages), kv.shape[2:].numel()
    fits = 2 * entries * page_elements * dtype.itemsize <= MAX_SCRATCH_BYTES
    if kv.dtype != torch.float8_e4m3fn or converts_once or not fits or len(kv) == 1:
        return kv, batch.pages

    expanded = kv.new_empty(2, entries, *kv.shape[2:], dtype=dtype)
    pages, block = torch.empty_like(batch.pages), 8192
    _expand_pages[entries, triton.cdiv(page_elements, block)](
        *for_kernels(kv),
        batch.pages,
        batch.long_tiles,
        batch.long_ranges,
        *expanded,
        pages,
        len(batch.long_tiles),
        PAGE_SIZE=kv.shape[2],
        PAGE_ELEMENTS=page_elements,
        TILES=256,
        BLOCK=block,
        num_warps=8,
    )
    return expanded, pages

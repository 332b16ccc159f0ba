"""Copies of whole pages out of and into the pool."""

import math

import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.triton_ops.kv_format import for_kernels


@triton.jit(do_not_specialize=["pool_pages"], do_not_specialize_on_alignment=["pages"])
def _copy_pages(
    pool: tl.tensor,
    pages: tl.tensor,
    data: tl.tensor,
    pool_pages: tl.tensor,
    INTO_POOL: tl.constexpr,
    PLANES: tl.constexpr,
    PLANE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A plane is one layer's keys, or its values, within one page."""
    index, plane = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    elements = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    mask = elements < PLANE_SIZE
    in_pool = pool + (plane * pool_pages + tl.load(pages + index)) * PLANE_SIZE + elements
    in_data = data + (index * PLANES + plane) * PLANE_SIZE + elements
    if INTO_POOL:
        tl.store(in_pool, tl.load(in_data, mask=mask), mask=mask)
    else:
        tl.store(in_data, tl.load(in_pool, mask=mask), mask=mask)


def _copy(pool: Tensor, pages: Tensor, data: Tensor, *, into_pool: bool) -> None:
    planes, plane_size, block = math.prod(pool.shape[:2]), math.prod(pool.shape[3:]), 4096
    pool, data = for_kernels(pool), for_kernels(data)
    _copy_pages[len(pages), planes, triton.cdiv(plane_size, block)](
        pool, pages, data, pool.shape[2], into_pool, planes, plane_size, block
    )


def gather_pages(pool: Tensor, pages: Tensor) -> Tensor:
    data = pool.new_empty(len(pages), *pool.shape[:2], *pool.shape[3:])
    _copy(pool, pages, data, into_pool=False)
    return data


def scatter_pages(pool: Tensor, pages: Tensor, data: Tensor) -> None:
    _copy(pool, pages, data, into_pool=True)

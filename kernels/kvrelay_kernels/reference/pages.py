"""Copies of whole pages out of and into the pool."""

from collections.abc import Sequence

import torch
from torch import Tensor


def new_pool(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device=device)


def gather_pages(pool: Tensor, pages: Tensor) -> Tensor:
    return pool.movedim(2, 0).index_select(0, pages).contiguous()


def scatter_pages(pool: Tensor, pages: Tensor, data: Tensor) -> None:
    pool.movedim(2, 0)[pages] = data

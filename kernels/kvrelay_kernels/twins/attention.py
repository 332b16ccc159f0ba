"""Paged attention, one sequence at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay_kernels.batch import RaggedBatch


def paged_attention(queries: Tensor, kv: Tensor, batch: RaggedBatch, window: int | None) -> Tensor:
    page_size = kv.shape[2]
    out = torch.empty_like(queries)
    tiles = batch.short_tiles.tolist() + batch.long_tiles.tolist()
    for query_start, query_len, kv_len, page_start, first_row in tiles:
        if first_row or not query_len:
            continue  # a sequence's first tile stands for all of it
        rows = slice(query_start, query_start + query_len)
        first_key = max(0, kv_len - query_len - window + 1) if window else 0
        pages = batch.pages[page_start : page_start + -(-kv_len // page_size)]
        keys, values = (half.index_select(0, pages).flatten(0, 1)[first_key:kv_len] for half in kv)
        out[rows] = _attend(queries[rows], keys.to(out.dtype), values.to(out.dtype), window)
    return out


def _attend(queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
    """Attention for queries that stand at the last positions of `keys`."""
    query_len, _, head_dim = queries.shape
    kv_len, kv_heads, _ = keys.shape
    keys, values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    if query_len == 1:
        # A group's heads act as the rows of one query, so each key is read once.
        grouped = queries.view(1, kv_heads, -1, head_dim)
        return F.scaled_dot_product_attention(grouped, keys, values).reshape_as(queries)
    key_positions = torch.arange(kv_len, device=keys.device)
    distance = key_positions[-query_len:, None] - key_positions
    visible = (distance >= 0) & (distance < (window or kv_len))
    attended = F.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys, values, attn_mask=visible, enable_gqa=True
    )
    return attended[0].transpose(0, 1)

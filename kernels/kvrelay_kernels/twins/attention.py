"""Paged attention as calls of torch's dense attention, on keys that are copied out of the pool.

The calls, with their indices and masks, are worked out once for a step and serve every layer.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay_kernels.batch import RaggedBatch
from kvrelay_kernels.twins.bundles import Call, plan_calls

# Up to this many queries, a group's heads become rows of one head, so that a key is read once for
# all of them. With more that gains nothing, and the mask would be as many times larger.
MAX_FOLDED_QUERIES = 32


class _DenseAttention:
    def __init__(self, call: Call, queries: Tensor, kv: Tensor, workspace: Tensor) -> None:
        num_tokens, heads, head_dim = queries.shape
        _, pages, page_size, kv_heads, _ = kv.shape
        count, length = call.tokens.shape
        self.is_causal = call.visible is None and length > 1
        self.is_folded = length <= MAX_FOLDED_QUERIES and not self.is_causal
        fold = heads // kv_heads if self.is_folded else 1
        self.query_shape = count, heads // fold, length * fold, head_dim

        rows = call.tokens[:, None, :, None] * heads + np.arange(heads).reshape(-1, 1, fold)
        self.rows = torch.from_numpy(rows.ravel()).to(kv.device)  # among [tokens * heads]
        self.is_whole_step = np.array_equal(rows.ravel(), np.arange(num_tokens * heads))

        slots = np.stack([call.slots, call.slots + pages * page_size])  # keys, then values
        self.slots = torch.from_numpy(slots.ravel()).to(kv.device)
        self.copy = workspace[: slots.size]
        self.keys, self.values = self.copy.view(*slots.shape, kv_heads, head_dim).transpose(2, 3)
        self.mask = None
        if call.visible is not None:
            is_hidden = torch.from_numpy(~call.visible.repeat(fold, axis=1)[:, None]).to(kv.device)
            self.mask = queries.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -math.inf)

    def __call__(self, queries: Tensor, kv_slots: Tensor) -> Tensor:
        if kv_slots.dtype == queries.dtype:
            torch.index_select(kv_slots, 0, self.slots, out=self.copy)
        else:
            self.copy.copy_(kv_slots.index_select(0, self.slots))
        return F.scaled_dot_product_attention(
            queries.view(*self.query_shape),
            self.keys,
            self.values,
            self.mask,
            is_causal=self.is_causal,
            enable_gqa=not self.is_folded,
        )


def _plan(
    queries: Tensor, kv: Tensor, batch: RaggedBatch, window: int | None
) -> list[_DenseAttention]:
    calls = plan_calls(batch, kv.shape[2], window)
    most_keys = max((call.slots.size for call in calls), default=0)
    workspace = queries.new_empty(2 * most_keys, kv.shape[3] * kv.shape[4])
    return [_DenseAttention(call, queries, kv, workspace) for call in calls]


def paged_attention(queries: Tensor, kv: Tensor, batch: RaggedBatch, window: int | None) -> Tensor:
    shape, kv_shape = queries.shape, kv.shape
    key = _DenseAttention, shape, queries.dtype, kv_shape, window
    if (plan := batch.memo.get(key)) is None:
        plan = batch.memo[key] = _plan(queries, kv, batch, window)

    head_dim = shape[2]
    kv_slots = kv.view(-1, kv_shape[3] * head_dim)
    queries = queries.contiguous()
    if len(plan) == 1 and plan[0].is_whole_step:
        whole: Tensor = plan[0](queries, kv_slots).reshape_as(queries)
        return whole
    rows = queries.view(-1, head_dim)
    out = torch.empty_like(rows)
    for attend in plan:
        attended = attend(rows.index_select(0, attend.rows), kv_slots)
        out.index_copy_(0, attend.rows, attended.reshape(-1, head_dim))
    return out.view(shape)

"""Paged attention as calls of torch's dense attention, on keys gathered from the pool.

The calls, with their indices and masks, are worked out once for a step and serve every layer.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay_kernels.batch import RaggedBatch
from kvrelay_kernels.options import USUAL_ATTENTION, AttentionOptions
from kvrelay_kernels.reference.bundles import Call, plan_calls

# Up to this many queries, a group's heads become rows of one head, so that a key is read once for
# all of them. With more that gains nothing, and the mask would be as many times larger.
MAX_FOLDED_QUERIES = 32


class _DenseAttention:
    def __init__(self, call: Call, queries: Tensor, kv: Tensor, workspace: Tensor) -> None:
        num_tokens, heads, head_dim = queries.shape
        halves, pages, page_size, kv_heads, _ = kv.shape
        count, length = call.tokens.shape
        self.is_causal = call.visible is None and length > 1
        self.is_folded = length <= MAX_FOLDED_QUERIES and not self.is_causal
        fold = heads // kv_heads if self.is_folded else 1
        self.query_shape = count, heads // fold, length * fold, head_dim

        rows = call.tokens[:, None, :, None] * heads + np.arange(heads).reshape(-1, 1, fold)
        self.rows = torch.from_numpy(rows.ravel()).to(kv.device)  # among [tokens * heads]
        self.is_whole_step = np.array_equal(rows.ravel(), np.arange(num_tokens * heads))

        slots = np.stack([call.slots + half * pages * page_size for half in range(halves)])
        self.slots = torch.from_numpy(slots.ravel()).to(kv.device)
        self.copy, self.slot_size = workspace[: slots.size], kv_heads * head_dim
        self.halves = list(self.copy.view(*slots.shape, kv_heads, head_dim).transpose(2, 3))
        # A sequence whose pages lie in a row is read where it is.
        self.is_in_place = (
            count == 1 and kv.dtype == queries.dtype and (np.diff(call.slots) == 1).all()
        )
        self.layout = self.halves[0].shape, self.halves[0].stride()
        self.offsets = (slots[:, 0, 0] * self.slot_size).tolist()
        self.mask = None
        if call.visible is not None:
            is_hidden = torch.from_numpy(~call.visible.repeat(fold, axis=1)[:, None]).to(kv.device)
            self.mask = queries.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -math.inf)

    def _keys_and_values(self, kv: Tensor) -> list[Tensor]:
        if self.is_in_place:
            start = kv.storage_offset()
            return [kv.as_strided(*self.layout, start + offset) for offset in self.offsets]
        kv_slots = kv.view(-1, self.slot_size)
        if kv.dtype == self.copy.dtype:
            torch.index_select(kv_slots, 0, self.slots, out=self.copy)
        else:
            self.copy.copy_(kv_slots.index_select(0, self.slots))
        return self.halves

    def __call__(self, queries: Tensor, kv: Tensor, options: AttentionOptions) -> Tensor:
        halves, queries = self._keys_and_values(kv), queries.view(*self.query_shape)
        scale = options.scale or queries.shape[-1] ** -0.5
        attended = F.scaled_dot_product_attention(
            queries,
            halves[0],
            halves[-1],
            self.mask,
            is_causal=self.is_causal,
            scale=scale,
            enable_gqa=not self.is_folded,
        )
        if options.sinks is None:
            return attended
        # A sink takes its share of the softmax from all the keys alike.
        keys = halves[0].repeat_interleave(queries.shape[1] // halves[0].shape[1], dim=1)
        scores = queries.float() @ keys.float().mT * scale
        if self.is_causal:
            scores += torch.full_like(scores[0, 0], -math.inf).triu(1)
        log_sums = (scores if self.mask is None else scores + self.mask).logsumexp(-1, True)
        sinks = options.sinks[self.rows % len(options.sinks)].view_as(log_sums)
        return (attended * torch.sigmoid(log_sums - sinks)).to(queries.dtype)


def _plan(
    queries: Tensor, kv: Tensor, batch: RaggedBatch, window: int | None, hides_first_key: bool
) -> list[_DenseAttention]:
    calls = plan_calls(batch, kv.shape[2], window, hides_first_key)
    most_keys = max((call.slots.size for call in calls), default=0)
    workspace = queries.new_empty(2 * most_keys, kv.shape[3] * kv.shape[4])
    return [_DenseAttention(call, queries, kv, workspace) for call in calls]


def paged_attention(
    queries: Tensor,
    kv: Tensor,
    batch: RaggedBatch,
    window: int | None,
    *,
    options: AttentionOptions = USUAL_ATTENTION,
) -> Tensor:
    shape = queries.shape
    key = _DenseAttention, shape, queries.dtype, kv.shape, kv.dtype, window, options.hides_first_key
    if (plan := batch.memo.get(key)) is None:
        plan = batch.memo[key] = _plan(queries, kv, batch, window, options.hides_first_key)

    head_dim = shape[2]
    queries = queries.contiguous()
    if len(plan) == 1 and plan[0].is_whole_step:
        out: Tensor = plan[0](queries, kv, options).reshape_as(queries)
    else:
        rows = queries.view(-1, head_dim)
        out = torch.empty_like(rows)
        for attend in plan:
            attended = attend(rows.index_select(0, attend.rows), kv, options)
            out.index_copy_(0, attend.rows, attended.reshape(-1, head_dim))
    return out.view(shape)[..., head_dim - (options.value_dim or head_dim) :]

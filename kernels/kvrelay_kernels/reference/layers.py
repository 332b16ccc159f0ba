"""The row-wise ops between a layer's matrix products. All compute in float32.

In a decode step on CPU a torch call costs more than its arithmetic, and so does a view. These make
few of either, and work out once for a step what all its layers need.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay_kernels.batch import RaggedBatch


@cache
def _scalar(value: float, device: torch.device) -> Tensor:
    """A Python number would be made into a tensor anew by every call that is given it."""
    return torch.tensor(value, device=device)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Half the cost of torch's own, which on CPU is a chain of a dozen calls."""
    width, device = x.shape[-1], x.device
    if x.numel() == width and x.is_cpu:  # a lone row's scale is a number, which saves two calls
        scale = (torch.linalg.vector_norm(x).item() ** 2 / width + eps) ** -0.5
        return torch.addcmul(_scalar(0.0, device), x, weight, value=scale)
    length = torch.linalg.vector_norm(x, 2, -1, True).hypot_(_scalar((width * eps) ** 0.5, device))
    return torch.addcmul(_scalar(0.0, device), x / length, weight, value=width**0.5)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    if total.dtype == torch.float32:
        return _rms_norm(total, weight, eps), total
    return _rms_norm(total.float(), weight, eps).to(total.dtype), total


class _Rotation:
    """It holds a step's angles and slots, and a workspace with the views that layers need."""

    def __init__(self, batch: RaggedBatch, qkv: Tensor, kv_heads: int, cos_sin: Tensor) -> None:
        tokens, all_heads, head_dim = qkv.shape
        heads = all_heads - 2 * kv_heads
        # What a head's low half, and its high half, add to both halves of the result.
        self.from_low = cos_sin.index_select(0, batch.positions)[:, None]
        cos, sin = self.from_low.unbind(2)
        self.from_high = torch.stack([-sin, cos], dim=2)
        self.slots = batch.slots[batch.slots >= 0].long()  # padding comes last

        workspace = cos_sin.new_empty(2, tokens, all_heads, head_dim)
        rotated, self.given = workspace
        self.given_queries, self.given_keys, _ = self.given.split([heads, kv_heads, kv_heads], 1)
        self.low, self.high = self.given[:, :-kv_heads, None].chunk(2, dim=-1)
        self.rotated = rotated[:, :-kv_heads].unflatten(-1, (2, -1))
        self.queries = rotated[:, :heads]
        self.keys_and_values = workspace.as_strided(  # the rotated keys, and the given values
            (2, len(self.slots), kv_heads, head_dim),
            (rotated.numel() + kv_heads * head_dim, *rotated.stride()),
            heads * head_dim,
        )


def rope_and_store(
    qkv: Tensor, kv: Tensor, batch: RaggedBatch, cos_sin: Tensor, qk_norm: Tensor | None, eps: float
) -> Tensor:
    _, _, _, kv_heads, head_dim = kv.shape
    key = _Rotation, qkv.shape, kv_heads, cos_sin
    if (step := batch.memo.get(key)) is None:
        step = batch.memo[key] = _Rotation(batch, qkv, kv_heads, cos_sin)

    step.given.copy_(qkv)
    if qk_norm is not None:
        for heads, weight in zip((step.given_queries, step.given_keys), qk_norm, strict=True):
            heads.copy_(_rms_norm(heads, weight, eps))
    torch.mul(step.low, step.from_low, out=step.rotated).addcmul_(step.high, step.from_high)

    kv = kv.view(2, -1, kv_heads, head_dim)
    if kv.dtype == torch.float32:
        kv.index_copy_(1, step.slots, step.keys_and_values)
    else:  # saturating, since torch's cast to 8 bits may give NaN beyond their range
        limit = torch.finfo(kv.dtype).max
        kv[:, step.slots] = step.keys_and_values.clamp(-limit, limit).to(kv.dtype)
    queries: Tensor = step.queries
    return queries.clone() if qkv.dtype == torch.float32 else queries.to(qkv.dtype)


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    if gate_up.dtype != torch.float32:
        return silu_and_multiply(gate_up.float()).to(gate_up.dtype)
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)

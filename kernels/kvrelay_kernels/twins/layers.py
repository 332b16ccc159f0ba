"""The row-wise ops between a layer's matrix products. All compute in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay_kernels.batch import RaggedBatch


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps)


def _encode(x: Tensor, stored: torch.dtype) -> Tensor:
    """An 8-bit pool saturates; torch's own cast may give NaN beyond its range."""
    if x.dtype == stored:
        return x
    limit = torch.finfo(stored).max
    return x.clamp(-limit, limit).to(stored)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    return _rms_norm(total, weight, eps).to(x.dtype), total


def rope_and_store(
    qkv: Tensor, kv: Tensor, batch: RaggedBatch, cos_sin: Tensor, qk_norm: Tensor | None, eps: float
) -> Tensor:
    kv_heads = kv.shape[3]
    heads = qkv.shape[1] - 2 * kv_heads
    both, values = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
    if qk_norm is not None:
        queries, keys = both[:, :heads], both[:, heads:]
        both = torch.cat([_rms_norm(queries, qk_norm[0], eps), _rms_norm(keys, qk_norm[1], eps)], 1)
    cos, sin = cos_sin.index_select(0, batch.positions).chunk(2, dim=1)
    low, high = both.chunk(2, dim=-1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)

    num_real = int((batch.slots >= 0).sum())  # padding comes last
    slots = batch.slots[:num_real]
    key_slots, value_slots = kv.flatten(1, 2)
    key_slots[slots] = _encode(rotated[:num_real, heads:], kv.dtype)
    value_slots[slots] = _encode(values[:num_real], kv.dtype)
    return rotated[:, :heads].contiguous()


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)

"""The row-wise ops between a layer's matrix products. All compute in float32."""

import torch
from torch import Tensor

from kvrelay_kernels.batch import RaggedBatch
from kvrelay_kernels.options import SILU, Activation


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    return _rms_norm(total, weight, eps).to(total.dtype), total


def rope_and_store(
    qkv: Tensor, kv: Tensor, batch: RaggedBatch, cos_sin: Tensor, qk_norm: Tensor | None, eps: float
) -> Tensor:
    halves, _, _, kv_heads, head_dim = kv.shape
    heads = [qkv.shape[1] - halves * kv_heads, *[kv_heads] * halves]
    parts: list[Tensor] = list(qkv.float().split(heads, 1))
    for at, weight in enumerate(() if qk_norm is None else qk_norm):
        parts[at] = _rms_norm(parts[at], weight, eps)
    cos, sin = cos_sin.index_select(0, batch.positions)[:, None].unbind(2)
    pairs = cos_sin.shape[2]
    for at in range(2):
        low, high, rest = parts[at].split([pairs, pairs, head_dim - 2 * pairs], 2)
        parts[at] = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2)

    if (slots := batch.memo.get(rope_and_store)) is None:
        slots = batch.memo[rope_and_store] = batch.slots[batch.slots >= 0].long()
    stored = torch.stack(parts[1:])[:, : len(slots)]  # padding comes last
    # It saturates, since torch's cast to 8 bits may give NaN beyond their range.
    limit = torch.finfo(kv.dtype).max
    kv.view(halves, -1, kv_heads, head_dim)[:, slots] = stored.clamp(-limit, limit).to(kv.dtype)
    return parts[0].to(qkv.dtype)


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    slope, cubic, limit, shift = activation
    gate, up = gate_up.float().chunk(2, -1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    opening = torch.sigmoid(gate * (slope + cubic * gate * gate))
    return (gate * opening * (up + shift)).to(gate_up.dtype)


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    return activate(gate_up, SILU)

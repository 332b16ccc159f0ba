"""The gated delta net, a token at a time and in float32."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay_kernels.states import NULL_SLOT, DeltaWeights, StateBatch

L2_NORM_EPS = 1e-6


def gated_delta(
    qkvz: Tensor, gates: Tensor, states: Tensor, batch: StateBatch, weights: DeltaWeights
) -> Tensor:
    key_heads, key_dim, value_dim = states.shape[1], weights.key_dim, len(weights.norm)
    group, (taps, channels) = len(weights.rates) // key_heads, weights.taps.shape
    widths = [key_dim, key_dim, group * value_dim]
    history_size = (taps - 1) * sum(widths)

    def by_key_head(rows: Tensor) -> Tensor:
        """Takes `[rows, channels]` to `[key_heads, rows, the head's channels]`."""
        parts = rows.split([key_heads * each for each in widths], dim=1)
        return torch.cat([x.unflatten(1, (key_heads, -1)) for x in parts], dim=2).transpose(0, 1)

    inputs, filters = by_key_head(qkvz[:, :channels].float()), by_key_head(weights.taps)
    logits, steps = gates.float().unflatten(1, (2, key_heads, group)).unbind(1)
    steps = F.softplus(steps + weights.step_bias.view(key_heads, group))
    betas, decays = logits.sigmoid(), (weights.rates.view(key_heads, group) * steps).exp()
    out = inputs.new_zeros(len(qkvz), key_heads, group, value_dim)
    sources, stops, targets = (x.tolist() for x in (batch.sources, batch.stops, batch.targets))

    for first, end in pairwise(batch.starts.tolist()):
        if first == end:
            continue
        source = states[sources[first]]
        history = source[:, :history_size].unflatten(1, (taps - 1, -1))
        state = source[:, history_size:].unflatten(1, (group, key_dim, value_dim))
        seen = torch.cat([history, inputs[:, first:end]], dim=1)
        mixed = F.silu((seen.unfold(1, taps, 1) * filters.mT[:, None]).sum(-1))
        queries, keys, values = mixed.split(widths, dim=2)
        queries, keys = _unit(queries) * key_dim**-0.5, _unit(keys)
        for at, token in enumerate(range(first, end)):
            query, key = queries[:, at, None, :, None], keys[:, at, None, :, None]
            state = state * decays[token, :, :, None, None]
            error = values[:, at].view(key_heads, group, value_dim) - (state * key).sum(2)
            state = state + key * (betas[token, :, :, None] * error)[:, :, None]
            out[token] = (state * query).sum(2)
            if token + 1 == stops[token] and targets[token] != NULL_SLOT:
                latest = seen[:, at + 1 : at + taps]
                states[targets[token]] = torch.cat([latest.flatten(1), state.flatten(1)], dim=1)

    normed = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + weights.eps) * weights.norm
    return (normed.flatten(1) * F.silu(qkvz[:, channels:].float())).to(qkvz.dtype)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)

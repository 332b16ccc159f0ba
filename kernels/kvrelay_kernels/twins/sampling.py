"""Gumbel-max sampling, with noise that is a hash of a row's key and a token's id."""

import math

import torch
from torch import Tensor

from kvrelay_kernels.batch import SamplingBatch

_LOW_32_BITS = 0xFFFFFFFF


def sample(logits: Tensor, batch: SamplingBatch) -> Tensor:
    tokens = logits.argmax(dim=-1)
    for row, temperature in enumerate(batch.temperature.tolist()):
        if temperature == 0:
            continue
        scores = logits[row] + temperature * _gumbel(batch.noise_keys[row], logits.shape[1])
        if batch.filters is not None:
            cutoff = _cutoff(logits[row], temperature, *batch.filters[row].tolist())
            scores.masked_fill_(logits[row] < cutoff, -math.inf)
        tokens[row] = scores.argmax()
    return tokens


def _cutoff(logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float) -> Tensor:
    """The lowest logit that passes the filters. Tokens that tie with it pass too."""
    cutoff = logits.max() + temperature * (math.log(min_p) if min_p else -math.inf)
    if 0 < top_k < len(logits):
        kth = logits.topk(int(top_k)).values[-1]
        logits = logits[~(logits < kth)]  # never empty, even if all are NaN
        cutoff = cutoff.maximum(kth)
    if top_p < 1:
        ranked = logits.sort(descending=True).values
        mass = ((ranked - ranked[0]) / temperature).exp().cumsum(0)
        cutoff = cutoff.maximum(ranked[(mass < top_p * mass[-1]).sum()])
    return cutoff


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, on int64 since torch has little uint32 arithmetic."""
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _LOW_32_BITS
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _LOW_32_BITS
    return bits ^ (bits >> 16)


def _gumbel(key: Tensor, vocab_size: int) -> Tensor:
    tokens = torch.arange(vocab_size, device=key.device)
    bits = _mix(_mix(tokens ^ (key & _LOW_32_BITS)) ^ ((key >> 32) & _LOW_32_BITS))
    # Large noise comes from uniforms near 0, where float32 is finest, so rare tokens stay fair.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))

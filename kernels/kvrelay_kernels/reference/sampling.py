"""Gumbel-max sampling, with noise that is a hash of a row's key and a token's id."""

import math

import torch
from torch import Tensor

from kvrelay_kernels.batch import SamplingBatch


def sample(logits: Tensor, batch: SamplingBatch) -> Tensor:
    tokens = logits.argmax(dim=-1)
    for row, temperature in enumerate(batch.temperature.tolist()):
        if temperature == 0:
            continue
        scores = _gumbel(int(batch.noise_keys[row]), logits).mul_(temperature).add_(logits[row])
        if batch.filters is not None:
            cutoff = filter_cutoff(logits[row], temperature, *batch.filters[row].tolist())
            scores.masked_fill_(logits[row] < cutoff, -math.inf)
        tokens[row] = scores.argmax()
    return tokens


def filter_cutoff(
    logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float
) -> Tensor:
    """The lowest logit that passes the filters. Tokens that tie with it pass too."""
    peak = logits.max()
    cutoff = peak + temperature * (math.log(min_p) if min_p else -math.inf)
    if 0 < top_k < len(logits):
        kth = logits.topk(int(top_k)).values[-1]
        logits = logits[~(logits < kth)]  # never empty, even if all are NaN
        cutoff = cutoff.maximum(kth)
    if top_p < 1:
        shares = ((logits - peak) / temperature).softmax(0)
        # Tokens this rare add up to less than 1 - top_p, so none passes and none need be sorted.
        may_pass = ~(shares < (1 - top_p) / (2 * len(logits)))
        ranked, order = logits[may_pass].sort(descending=True)
        before_last = shares[may_pass][order[:-1]].cumsum(0)
        cutoff = cutoff.maximum(ranked[(before_last < top_p).sum()])
    return cutoff


def _as_int32(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, in place. int32 wraps as uint32 does, but shifts its sign."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, None)):
        bits ^= (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)
        if factor:
            bits *= _as_int32(factor)
    return bits


def _gumbel(key: int, logits: Tensor) -> Tensor:
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    bits = _mix(_mix(tokens ^ _as_int32(key)) ^ _as_int32(key >> 32)).view(torch.uint32)
    # Large noise comes from uniforms near 0, where float32 is finest, so rare tokens stay fair.
    uniform = bits.float().add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()

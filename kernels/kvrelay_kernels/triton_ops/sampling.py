"""Gumbel-max sampling with no sort of the vocabulary and no wait for the host.

Top-k, top-p and min-p each keep the logits above some value, so a row's filters come down to one
cutoff. Each pass over the row tries several pivots, and keeps the interval that holds the cutoff.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.batch import SamplingBatch

INF = tl.constexpr(float("inf"))
# Each pivot holds a sum in registers for every lane of a block, so more would spill.
PIVOTS = tl.constexpr(8)


@triton.jit
def _load_block(
    row: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    tokens = start + tl.arange(0, BLOCK)
    return tl.load(row + tokens, mask=tokens < VOCAB, other=-INF)


@triton.jit
def _narrow(
    row: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    target: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Reads the row once, and returns the part of [low, high] that holds the cutoff.

    The first pivot is `low`. So a pass either ends the search there or moves `low` past a logit.
    """
    fraction = tl.arange(0, PIVOTS)[:, None] / PIVOTS
    pivots = (1 - fraction) * low + fraction * high
    pivots = tl.where((pivots > low) & (pivots < high), pivots, low)

    weight_above = tl.zeros([PIVOTS, BLOCK], tl.float32)
    least = tl.full([BLOCK], INF, tl.float32)
    greatest = tl.full([BLOCK], -INF, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        logits = _load_block(row, start, VOCAB, BLOCK)
        weight = 1.0 if sharpness is None else tl.exp((logits - peak) * sharpness)[None, :]
        weight_above = tl.where(logits[None, :] > pivots, weight_above + weight, weight_above)
        least = tl.where(logits > low, tl.minimum(least, logits), least)
        greatest = tl.where(logits <= high, tl.maximum(greatest, logits), greatest)

    is_below_cutoff = tl.sum(weight_above, axis=1, keep_dims=True) >= target
    high = tl.minimum(tl.max(greatest), tl.min(tl.where(is_below_cutoff, INF, pivots)))
    low = tl.maximum(tl.min(least), tl.max(tl.where(is_below_cutoff, pivots, -INF)))
    return tl.minimum(low, high), high


@triton.jit
def _search(
    row: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    target: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the greatest logit, from `low` up, at and above which the weight reaches `target`.

    A logit weighs exp((logit - peak) * sharpness), or 1 if `sharpness` is None.
    """
    high = peak
    while low < high:
        low, high = _narrow(row, low, high, peak, sharpness, target, VOCAB, BLOCK)
    return low


@triton.jit
def _find_cutoffs(
    logits: tl.tensor,
    temperatures: tl.tensor,
    filters: tl.tensor,
    cutoffs: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCAB
    temperature = tl.load(temperatures + index)
    top_k = tl.load(filters + 3 * index)
    top_p = tl.load(filters + 3 * index + 1)
    min_p = tl.load(filters + 3 * index + 2)
    if temperature == 0:
        tl.store(cutoffs + index, -INF)
        return

    least = tl.full([BLOCK], INF, tl.float32)
    greatest = tl.full([BLOCK], -INF, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        block = _load_block(row, start, VOCAB, BLOCK)
        least = tl.minimum(least, tl.where(block > -INF, block, INF))
        greatest = tl.maximum(greatest, block)
    cutoff, peak = tl.min(least), tl.max(greatest)

    if top_k > 0:
        cutoff = _search(row, cutoff, peak, None, top_k, VOCAB, BLOCK)
    if top_p < 1:
        sharpness = 1 / temperature
        mass = tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCAB, BLOCK):
            block = _load_block(row, start, VOCAB, BLOCK)
            mass += tl.where(block >= cutoff, tl.exp((block - peak) * sharpness), 0.0)
        cutoff = _search(row, cutoff, peak, sharpness, top_p * tl.sum(mass), VOCAB, BLOCK)
    if min_p > 0:
        cutoff = tl.maximum(cutoff, peak + temperature * tl.log(min_p))
    tl.store(cutoffs + index, cutoff)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finalizer."""
    bits = (bits ^ (bits >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(tokens.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u) loses a small u to rounding; its series does not.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))


@triton.jit
def _best_of_each_block(
    logits: tl.tensor,
    temperatures: tl.tensor,
    noise_keys: tl.tensor,
    cutoffs: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, start = tl.program_id(0), tl.program_id(1) * BLOCK
    scores = _load_block(logits + index.to(tl.int64) * VOCAB, start, VOCAB, BLOCK)
    if cutoffs is not None:
        scores = tl.where(scores >= tl.load(cutoffs + index), scores, -INF)
    temperature = tl.load(temperatures + index)
    if temperature > 0:
        scores += temperature * _gumbel(tl.load(noise_keys + index), start + tl.arange(0, BLOCK))
    score, offset = tl.max(scores, axis=0, return_indices=True)
    target = index * tl.num_programs(1) + tl.program_id(1)
    tl.store(best_scores + target, score)
    # NaN logits can make any lane win; the id must still be one that the embedding has.
    tl.store(best_tokens + target, tl.minimum(start + offset, VOCAB - 1))


def sample(logits: Tensor, batch: SamplingBatch) -> Tensor:
    rows, vocab_size = logits.shape
    block = min(4096, triton.next_power_of_2(vocab_size))
    cutoffs = None
    if batch.filters is not None:
        cutoffs = logits.new_empty(rows)
        _find_cutoffs[(rows,)](
            logits, batch.temperature, batch.filters, cutoffs, vocab_size, block, num_warps=16
        )
    scores = logits.new_empty(rows, triton.cdiv(vocab_size, block))
    tokens = torch.empty_like(scores, dtype=torch.int64)
    _best_of_each_block[tuple(scores.shape)](
        logits, batch.temperature, batch.noise_keys, cutoffs, scores, tokens, vocab_size, block
    )
    return tokens.gather(1, scores.argmax(dim=1, keepdim=True)).squeeze(1)

"""A mixture of experts. Routing stays on the device, so the whole layer fits in a CUDA graph."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.matrix import PackedWeight
from kvrelay_kernels.triton_ops.gemm import Routes, gemm
from kvrelay_kernels.triton_ops.layers import silu_and_multiply

LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
NO_EXPERT = tl.constexpr(-1)


@triton.jit(do_not_specialize=["num_tokens"])
def _choose_experts(
    logits: tl.tensor,
    slots: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    num_tokens: tl.tensor,
    NORMALIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    expert = tl.arange(0, EXPERTS_BLOCK)[None, :]
    is_real = token < num_tokens
    is_routed = is_real
    if slots is not None:
        is_routed = tl.load(slots + token, mask=is_real, other=-1) >= 0
    mask = is_real[:, None] & (expert < EXPERTS)
    row = tl.load(logits + token[:, None] * EXPERTS + expert, mask=mask, other=0.0).to(tl.float32)
    # A row of NaN must still choose different experts that exist.
    row = tl.where(expert < EXPERTS, tl.where(row > LOWEST, row, LOWEST), -float("inf"))
    odds = tl.exp(row - tl.max(row, axis=1)[:, None])

    rank = tl.full([TOKENS, EXPERTS_BLOCK], TOP_K, tl.int32)
    for choice in range(TOP_K):
        best = tl.argmax(tl.where(rank < TOP_K, -float("inf"), row), axis=1)
        chosen = tl.where(is_routed, best, NO_EXPERT)
        tl.store(choices + choice * num_tokens + token, chosen, mask=is_real)
        rank = tl.where(expert == best[:, None], choice, rank)
    total = tl.sum(tl.where(rank < TOP_K, odds, 0.0) if NORMALIZE else odds, axis=1)
    pair = rank * num_tokens + token[:, None]
    tl.store(shares + pair, odds / total[:, None], mask=mask & (rank < TOP_K))


@triton.jit(do_not_specialize=["num_tokens", "num_pairs"])
def _list_pairs(
    choices: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    num_tokens: tl.tensor,
    num_pairs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    count = 0
    for start in range(0, num_pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        is_ours = tl.load(choices + pair, mask=pair < num_pairs, other=NO_EXPERT) == expert
        place = count + tl.cumsum(is_ours.to(tl.int32), 0) - 1
        tl.store(pairs + expert * num_tokens + place, pair, mask=is_ours)
        count += tl.sum(is_ours.to(tl.int32))
    tl.store(counts + expert, count)


def route(logits: Tensor, top_k: int, normalize: bool, slots: Tensor | None = None) -> Routes:
    """`logits` is `[tokens, experts]`. A token whose slot is negative goes to no expert."""
    tokens, experts = logits.shape
    choices = logits.new_empty(top_k, tokens, dtype=torch.int32)
    routes = Routes(
        pairs=choices.new_empty(experts, tokens),
        counts=choices.new_empty(experts),
        shares=torch.empty_like(choices, dtype=torch.float32),
    )
    block, experts_block = 8, triton.next_power_of_2(experts)
    _choose_experts[(triton.cdiv(tokens, block),)](
        logits,
        slots,
        choices,
        routes.shares,
        tokens,
        normalize,
        top_k,
        experts,
        experts_block,
        block,
    )
    _list_pairs[(experts,)](choices, routes.pairs, routes.counts, tokens, choices.numel(), 1024)
    return routes


def mix_experts(
    x: Tensor,
    logits: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    top_k: int,
    normalize: bool,
    slots: Tensor | None = None,
) -> Tensor:
    routes = route(logits, top_k, normalize, slots)
    return gemm(silu_and_multiply(gemm(x, gate_up, routes)), down, routes, mix=True)

"""A mixture of experts. Routing stays on the device, so the whole layer fits in a CUDA graph."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.matrix import PackedWeight
from kvrelay_kernels.options import USUAL_EXPERTS, ExpertOptions
from kvrelay_kernels.triton_ops.gemm import Routes, gemm
from kvrelay_kernels.triton_ops.layers import activate

LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
NO_EXPERT = tl.constexpr(-1)


@triton.jit
def _drop_groups(
    row: tl.tensor,
    expert: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> tl.tensor:
    """Ranks last the experts outside the groups whose best two sum highest."""
    group = expert // (EXPERTS // GROUPS)
    sums = tl.full(row.shape, -float("inf"), tl.float32)
    for index in range(GROUPS):
        members = tl.where(group == index, row, -float("inf"))
        others = tl.where(expert == tl.argmax(members, axis=1)[:, None], -float("inf"), members)
        pair = tl.max(members, axis=1) + tl.max(others, axis=1)
        sums = tl.where(group == index, pair[:, None], sums)
    is_kept = tl.zeros(row.shape, tl.int1)
    for _ in range(TOP_GROUPS):
        best = tl.argmax(tl.where(is_kept, -float("inf"), sums), axis=1)
        is_kept |= group == best[:, None] // (EXPERTS // GROUPS)
    return tl.where(is_kept | (expert >= EXPERTS), row, LOWEST)


@triton.jit(do_not_specialize=["num_tokens"])
def _choose_experts(
    logits: tl.tensor,
    slots: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    choice_bias: tl.tensor,
    scales: tl.tensor,
    num_tokens: tl.tensor,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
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
    if choice_bias is None:
        odds = tl.exp(row - tl.max(row, axis=1)[:, None])
    else:
        odds = 1 / (1 + tl.exp(-tl.maximum(row, -80.0)))
        row = odds + tl.load(choice_bias + expert, mask=expert < EXPERTS, other=-float("inf"))
    if GROUPS > 1:
        row = _drop_groups(row, expert, GROUPS, TOP_GROUPS, EXPERTS)

    rank = tl.full([TOKENS, EXPERTS_BLOCK], TOP_K, tl.int32)
    for choice in range(TOP_K):
        best = tl.argmax(tl.where(rank < TOP_K, -float("inf"), row), axis=1)
        chosen = tl.where(is_routed, best, NO_EXPERT)
        tl.store(choices + choice * num_tokens + token, chosen, mask=is_real)
        rank = tl.where(expert == best[:, None], choice, rank)
    if NORMALIZE or choice_bias is None:
        odds /= tl.sum(tl.where(rank < TOP_K, odds, 0.0) if NORMALIZE else odds, axis=1)[:, None]
    if scales is not None:
        odds *= tl.load(scales + expert, mask=expert < EXPERTS, other=0.0)
    pair = rank * num_tokens + token[:, None]
    tl.store(shares + pair, odds, mask=mask & (rank < TOP_K))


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


def route(
    logits: Tensor,
    top_k: int,
    normalize: bool,
    slots: Tensor | None = None,
    options: ExpertOptions = USUAL_EXPERTS,
) -> Routes:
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
        options.choice_bias,
        options.scales,
        tokens,
        normalize,
        options.groups,
        options.top_groups,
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
    options: ExpertOptions = USUAL_EXPERTS,
) -> Tensor:
    routes = route(logits, top_k, normalize, slots, options)
    activated = activate(gemm(x, gate_up, routes, bias=options.gate_up_bias), options.activation)
    return gemm(activated, down, routes, mix=True, bias=options.down_bias)

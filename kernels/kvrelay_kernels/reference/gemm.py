"""Products with a `PackedWeight`. Weights stay packed, and are expanded a slab at a time."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay_kernels.matrix import (
    CODE_BITS,
    INT4_MIDDLE,
    INT8_MIDDLE,
    PackedWeight,
    expand_scales,
    top_aligned_codes,
)
from kvrelay_kernels.options import USUAL_EXPERTS, ExpertOptions
from kvrelay_kernels.reference.layers import activate

SLAB_WEIGHTS = 2**20  # on CPU, few enough to stay in cache


def dequantize(matrix: PackedWeight, expert: int = 0, outputs: slice = slice(None)) -> Tensor:
    """Returns some outputs of one quantized expert, as float32 `[inputs, outputs]`."""
    codes = top_aligned_codes(matrix.values[expert, :, outputs], CODE_BITS[matrix.format])
    scales = expand_scales(matrix, expert, outputs)[:, None]
    scales = (scales.view(torch.float8_e4m3fn) if matrix.format == "nvfp4" else scales).float()
    if spare := len(scales) * matrix.group_size - len(codes):
        codes = codes[:spare] if spare < 0 else F.pad(codes, (0, 0, 0, spare))
    codes = codes.unflatten(0, (len(scales), matrix.group_size))

    if matrix.format == "int4":
        zeros = (
            INT4_MIDDLE if matrix.zeros is None else matrix.zeros[expert, :, None, outputs].short()
        )
        weights = codes.bitwise_right_shift_(12).bitwise_and_(15).sub_(zeros)
    elif matrix.format == "int8":
        weights = codes.bitwise_right_shift_(8).bitwise_and_(255).sub_(INT8_MIDDLE)
    elif matrix.format == "fp8":
        # The shift is signed, so the sign stays on top of a float16 that has the wrong bias.
        weights = codes.bitwise_right_shift_(1).bitwise_and_(~0x407F).view(torch.float16)
        scales = scales * 2.0 ** (15 - 7)
    else:
        weights = codes.bitwise_right_shift_(3).bitwise_and_(~0x71FF).view(torch.float16)
        if matrix.factors is None:
            scales = torch.exp2(scales - 127 + (15 - 1))
        else:
            scales = scales * 2.0 ** (15 - 1) * matrix.factors[expert, outputs]
    return torch.flatten(weights.float().mul_(scales), 0, 1)[: matrix.shape[2]]


def _multiply(x: Tensor, matrix: PackedWeight, expert: int) -> Tensor:
    if matrix.format == "plain":
        return F.linear(x, matrix.values[expert])
    _, outputs, inputs = matrix.shape
    width = max(1, SLAB_WEIGHTS // inputs // 64) * 64 if x.is_cpu else outputs
    slabs = (slice(start, start + width) for start in range(0, outputs, width))
    return torch.cat([x @ dequantize(matrix, expert, slab).to(x.dtype) for slab in slabs], dim=1)


def quantized_matmul(x: Tensor, matrix: PackedWeight) -> Tensor:
    matrix.check(x)
    return _multiply(x, matrix, 0)


def lay_out(matrix: PackedWeight, dtype: torch.dtype) -> PackedWeight:
    return PackedWeight.plain(matrix.values.to(dtype)) if matrix.format == "plain" else matrix


def linear(x: Tensor, matrix: PackedWeight, bias: Tensor | None = None) -> Tensor:
    if matrix.format == "plain":
        return F.linear(x, matrix.values[0], bias)
    product = quantized_matmul(x, matrix)
    return product if bias is None else product.add_(bias)


def batched_linear(x: Tensor, matrix: PackedWeight) -> Tensor:
    return torch.bmm(x, matrix.values.mT)


def embed(tokens: Tensor, matrix: PackedWeight, dtype: torch.dtype) -> Tensor:
    return F.embedding(tokens, matrix.values[0]).to(dtype)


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
    """It computes padding rows like any other, so it has no use for `slots`."""
    gate_up.check(x)
    down.check(x.new_empty(0, gate_up.shape[1] // 2))
    choices, shares = _route(logits.float(), top_k, normalize, options)

    chosen, pairs = choices.flatten().sort(stable=True)
    experts, counts = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))

    def each_expert(rows: Tensor, matrix: PackedWeight, bias: Tensor | None) -> Tensor:
        parts = zip(rows.split(counts), experts, strict=True)
        products = torch.cat([_multiply(part, matrix, expert) for part, expert in parts])
        return products if bias is None else products + bias[chosen]

    widened = each_expert(x[pairs // top_k], gate_up, options.gate_up_bias)
    outputs = each_expert(activate(widened, options.activation), down, options.down_bias)
    by_token = outputs[pairs.argsort()].unflatten(0, (-1, top_k))
    return torch.sum(by_token * shares[:, :, None], dim=1).to(x.dtype)


def _route(
    logits: Tensor, top_k: int, normalize: bool, options: ExpertOptions
) -> tuple[Tensor, Tensor]:
    """Returns each token's experts and their shares, both `[tokens, top_k]`."""
    odds, ranked = logits.softmax(-1), logits
    if options.choice_bias is not None:
        odds = logits.sigmoid()
        ranked = odds + options.choice_bias
    if options.groups > 1:
        grouped = ranked.unflatten(1, (options.groups, -1))
        sums = grouped.topk(2).values.sum(2)
        is_dropped = torch.ones_like(sums).scatter(1, sums.topk(options.top_groups).indices, 0) > 0
        ranked = grouped.masked_fill(is_dropped[:, :, None], -math.inf).flatten(1)
    choices = ranked.topk(top_k).indices
    shares = odds.gather(1, choices)
    if normalize:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    return choices, shares if options.scales is None else shares * options.scales[choices]

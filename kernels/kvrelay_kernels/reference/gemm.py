"""Products with a `PackedWeight`. Weights stay packed, and are expanded a slab at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay_kernels.matrix import (
    CODE_BITS,
    INT4_MIDDLE,
    PackedWeight,
    expand_scales,
    top_aligned_codes,
)
from kvrelay_kernels.reference.layers import silu_and_multiply

SLAB_WEIGHTS = 2**20  # on CPU, few enough to stay in cache


def dequantize(matrix: PackedWeight, expert: int = 0, outputs: slice = slice(None)) -> Tensor:
    """Returns some outputs of one quantized expert, as float32 `[inputs, outputs]`."""
    codes = top_aligned_codes(matrix.values[expert, :, outputs], CODE_BITS[matrix.format])
    scales = expand_scales(matrix, expert, outputs).float()[:, None]
    if spare := len(scales) * matrix.group_size - len(codes):
        codes = codes[:spare] if spare < 0 else F.pad(codes, (0, 0, 0, spare))
    codes = codes.unflatten(0, (len(scales), matrix.group_size))

    if matrix.format == "int4":
        zeros = (
            INT4_MIDDLE if matrix.zeros is None else matrix.zeros[expert, :, None, outputs].short()
        )
        weights = codes.bitwise_right_shift_(12).bitwise_and_(15).sub_(zeros)
    elif matrix.format == "fp8":
        # The shift is signed, so the sign stays on top of a float16 that has the wrong bias.
        weights = codes.bitwise_right_shift_(1).bitwise_and_(~0x407F).view(torch.float16)
        scales = scales * 2.0 ** (15 - 7)
    else:
        weights = codes.bitwise_right_shift_(3).bitwise_and_(~0x71FF).view(torch.float16)
        scales = torch.exp2(scales - 127 + (15 - 1))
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
) -> Tensor:
    """It computes padding rows like any other, so it has no use for `slots`."""
    gate_up.check(x)
    down.check(x.new_empty(0, gate_up.shape[1] // 2))
    best, choices = logits.float().topk(top_k)
    shares = best.softmax(-1) if normalize else logits.float().softmax(-1).gather(1, choices)

    chosen, pairs = choices.flatten().sort(stable=True)
    experts, counts = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))

    def each_expert(rows: Tensor, matrix: PackedWeight) -> Tensor:
        parts = zip(rows.split(counts), experts, strict=True)
        return torch.cat([_multiply(part, matrix, expert) for part, expert in parts])

    outputs = each_expert(silu_and_multiply(each_expert(x[pairs // top_k], gate_up)), down)
    by_token = outputs[pairs.argsort()].unflatten(0, (-1, top_k))
    return torch.sum(by_token * shares[:, :, None], dim=1).to(x.dtype)

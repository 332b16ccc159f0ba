"""Quantizes a plain checkpoint's weights as they load, for --quantization."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.config.quantization import QuantizationConfig
from kvrelay.weights.quant.values import QuantizedValues
from kvrelay_kernels.matrix import INT4_MIDDLE

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # of 0, 0.5, 1, 1.5, 2, 3, 4 and 6
SMALLEST_SCALE = 2.0**-24  # not zero in any dtype


def quantize(weights: Tensor, scheme: QuantizationConfig) -> QuantizedValues:
    """Rounds each weight to its nearest code. A group's result depends on that group alone."""
    inputs = weights.shape[1]
    size = scheme.group_size or inputs
    groups = F.pad(weights.float(), (0, -inputs % size)).unflatten(1, (-1, size))
    zeros = None
    if scheme.format == "fp8":
        scales = (groups.abs().amax(2, keepdim=True) / FP8_MAX).clamp(min=SMALLEST_SCALE**2)
        codes = (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    elif scheme.format == "mxfp4":
        codes, scales = _mxfp4(groups)
    else:
        codes, scales, zeros = _int4(groups, weights.dtype, scheme.has_zeros)
    return QuantizedValues(
        scheme.format,
        codes.flatten(1)[:, :inputs],
        size,
        scales[..., 0],
        None if zeros is None else zeros[..., 0],
    )


def _int4(
    groups: Tensor, dtype: torch.dtype, has_zeros: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    low, high = groups.aminmax(dim=2, keepdim=True)
    low, high = low.clamp(max=0), high.clamp(min=0)
    span = high - low if has_zeros else 2 * torch.maximum(high, -low)
    scales = (span / 15).clamp(min=SMALLEST_SCALE).to(dtype).float()  # as the kernel will see them
    zeros = (-low / scales).round().clamp(max=15).to(torch.uint8) if has_zeros else None
    codes = (groups / scales).round_().add_(INT4_MIDDLE if zeros is None else zeros)
    return codes.clamp_(0, 15).to(torch.uint8), scales.to(dtype), zeros


def _mxfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    # The largest weight lands in [3.5, 7), where it is nearest to 4 or 6.
    largest = groups.abs().amax(2, keepdim=True)
    exponents = (((largest.view(torch.int32) + (1 << 21)) >> 23) - 2).clamp(min=0)
    scaled = groups.abs().mul_(torch.exp2(127.0 - exponents))
    codes = (groups < 0).to(torch.uint8) << 3
    for below, midpoint in enumerate(E2M1_MIDPOINTS):
        codes += scaled >= midpoint if below % 2 else scaled > midpoint  # ties go to even codes
    return codes, exponents.to(torch.uint8)

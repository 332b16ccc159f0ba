"""Quantizes a plain checkpoint's weights as they load, for --quantization or random weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.config.quantization import QuantizationConfig
from kvrelay.weights.quant.values import QuantizedValues
from kvrelay_kernels.matrix import INT4_MIDDLE, INT8_MIDDLE

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # of 0, 0.5, 1, 1.5, 2, 3, 4 and 6
SMALLEST_SCALE = 2.0**-24  # not zero in any dtype
NVFP4_FACTOR = 2.0**-10  # Only random weights become nvfp4 here, and this suits their size.


def quantize(weights: Tensor, scheme: QuantizationConfig) -> QuantizedValues:
    """Rounds each weight to its nearest code. A group's result depends on that group alone."""
    inputs = weights.shape[1]
    size = scheme.group_size or inputs
    groups = F.pad(weights.float(), (0, -inputs % size)).unflatten(1, (-1, size))
    zeros = factors = None
    if scheme.format == "fp8":
        scales = (groups.abs().amax(2, keepdim=True) / FP8_MAX).clamp(min=SMALLEST_SCALE**2)
        codes = (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    elif scheme.format == "mxfp4":
        codes, scales = _mxfp4(groups)
    elif scheme.format == "nvfp4":
        codes, scales = _nvfp4(groups)
        factors = groups.new_full((len(groups),), NVFP4_FACTOR)
    elif scheme.format == "int8":
        scales = (groups.abs().amax(2, keepdim=True) / 127).clamp(min=SMALLEST_SCALE)
        codes = (groups / scales).round_().add_(INT8_MIDDLE).to(torch.uint8)
    else:
        codes, scales, zeros = _int4(groups, weights.dtype, scheme.has_zeros)
    return QuantizedValues(
        scheme.format,
        codes.flatten(1)[:, :inputs],
        size,
        scales[..., 0],
        None if zeros is None else zeros[..., 0],
        factors=factors,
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
    return _e2m1(groups * torch.exp2(127.0 - exponents)), exponents.to(torch.uint8)


def _nvfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    largest = groups.abs().amax(2, keepdim=True) / NVFP4_FACTOR
    scales = (largest / 6).clamp(2.0**-6, FP8_MAX).to(torch.float8_e4m3fn)
    return _e2m1(groups / (scales.float() * NVFP4_FACTOR)), scales.view(torch.uint8)


def _e2m1(values: Tensor) -> Tensor:
    scaled = values.abs()
    codes = (values < 0).to(torch.uint8) << 3
    for below, midpoint in enumerate(E2M1_MIDPOINTS):
        codes += scaled >= midpoint if below % 2 else scaled > midpoint  # ties go to even codes
    return codes

"""Quantized weights in one common form, between a checkpoint's layout and the kernels'."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.config.quantization import WeightFormat
from kvrelay_kernels.matrix import CODE_BITS, PackedWeight, pack_codes, scale_dtype


@dataclass(frozen=True)
class QuantizedValues:
    format: WeightFormat
    codes: Tensor  # uint8 [outputs, inputs]
    group_size: int
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # uint8 [outputs, groups]
    order: Tensor | None = None  # the input that each column takes, if not its own
    factors: Tensor | None = None  # float32 [outputs], for nvfp4


def to_matrix(parts: Sequence[QuantizedValues], dtype: torch.dtype) -> PackedWeight:
    """Returns a stack of one, with the outputs of each part in turn."""
    first = parts[0]
    codes = torch.cat([part.codes for part in parts])
    factors = [part.factors for part in parts if part.factors is not None]
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return PackedWeight(
        first.format,
        (1, len(codes), codes.shape[1]),
        pack_codes(codes, CODE_BITS[first.format]),
        first.group_size,
        torch.cat([part.scales.to(scale_dtype(first.format, dtype)) for part in parts]).T,
        torch.cat(zeros).T if zeros else None,
        factors=torch.cat(factors) if factors else None,
    ).map(lambda tensor: tensor[None].contiguous())

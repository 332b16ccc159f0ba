"""Quantized weights in one common form, between a checkpoint's layout and the kernels'."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.options import Quantization
from kvrelay_kernels.matrix import CODE_BITS, PackedWeight, pack_codes


@dataclass(frozen=True)
class QuantizedValues:
    format: Quantization
    codes: Tensor  # uint8 [outputs, inputs]
    group_size: int
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # uint8 [outputs, groups]
    order: Tensor | None = None  # the input that each column takes, if not its own


def to_matrix(parts: Sequence[QuantizedValues], dtype: torch.dtype) -> PackedWeight:
    """Returns a stack of one, with the outputs of each part in turn."""
    first = parts[0]
    codes = torch.cat([part.codes for part in parts])
    scale_dtype = {"fp8": torch.float32, "int4": dtype, "mxfp4": torch.uint8}[first.format]
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return PackedWeight(
        first.format,
        (1, len(codes), codes.shape[1]),
        pack_codes(codes, CODE_BITS[first.format]),
        first.group_size,
        torch.cat([part.scales.to(scale_dtype) for part in parts]).T,
        torch.cat(zeros).T if zeros else None,
    ).map(lambda tensor: tensor[None].contiguous())

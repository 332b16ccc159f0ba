"""The layout in which the compiled kernels read weights.

A 32-bit word holds consecutive inputs of one output, the first in its low bits: one float32, two
16-bit floats, four 8-bit codes or eight 4-bit codes. A strip is the words of 16 outputs, in the
order [inputs, outputs], so a product reads it as one stream, with a vector's lanes across outputs.
A panel is four strips, which one thread reads together, since a core fetches several streams faster
than one.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay_kernels.cpu.library import FORMATS, MatrixStruct
from kvrelay_kernels.matrix import BLOCK_WORDS, CODE_BITS, PackedWeight

PANEL, STRIP = 64, 16  # outputs
INPUT_UNIT = 16  # inputs are padded with zeros to a multiple of this


@dataclass(frozen=True)
class Panels(PackedWeight):
    """A matrix whose `values` are `[experts, strips, words, 16, a word's elements or bytes]`.

    Its `scales` and `zeros` are `[experts, panels, groups, 64]`, or half as wide for "offsets".
    """

    @cached_property
    def struct(self) -> MatrixStruct:
        """It points into this matrix's tensors, so it is valid only while the matrix lives."""
        if not all(each.is_cpu and each.is_contiguous() for each in self.tensors.values()):
            raise ValueError("the tensors of a matrix in panels must be contiguous, and on the CPU")
        tensors = self.values, self.scales, self.zeros, self.bases, self.factors
        scale_format = 0 if self.scales is None else FORMATS.get(self.scales.dtype, 0)
        return MatrixStruct(
            FORMATS[self.values.dtype if self.format == "plain" else self.format],
            FORMATS["fp8"] if self.format == "nvfp4" else scale_format,
            *self.shape,
            self.group_size,
            *(None if each is None else each.data_ptr() for each in tensors),
        )

    def weights(self) -> Tensor:
        _, outputs, inputs = self.shape
        rows = self.values.transpose(2, 3).flatten(3).flatten(1, 2)
        return rows[:, :outputs, :inputs]


def lay_out(matrix: PackedWeight, dtype: torch.dtype) -> Panels:
    if isinstance(matrix, Panels):
        return matrix
    _, outputs, inputs = matrix.shape
    is_plain = matrix.format == "plain"
    # A plain matrix may be narrower than the activations, which changes none of its products.
    matrix.check(torch.empty(0, inputs, dtype=matrix.values.dtype if is_plain else dtype))
    rows = _narrowest(matrix.values) if is_plain else _code_bytes(matrix)
    if is_plain and inputs % INPUT_UNIT:
        rows = F.pad(rows, (0, -inputs % INPUT_UNIT))
    if outputs % PANEL:
        rows = F.pad(rows, (0, 0, 0, -outputs % PANEL))
    if rows.data_ptr() % 4:  # a tensor in a mapped file may begin in the middle of a word
        rows = rows.clone()
    words = rows.view(torch.int32).unflatten(1, (-1, STRIP)).transpose(2, 3)
    # `contiguous` would keep the strides of a matrix with no rows, as most ranks' embedding is.
    words = words.clone(memory_format=torch.contiguous_format)
    values = words.view(rows.dtype).unflatten(3, (STRIP, -1))
    scales = _by_panel(matrix.scales, PANEL // 2 if matrix.scale_layout == "offsets" else PANEL)
    zeros = _by_panel(matrix.zeros, PANEL)
    return replace(Panels(**vars(matrix)), values=values, scales=scales, zeros=zeros)


def _narrowest(weights: Tensor) -> Tensor:
    """Returns the weights in 16 bits if that changes none, as when they came from a 16-bit file."""
    for dtype in (torch.bfloat16, torch.float16) if weights.dtype == torch.float32 else ():
        if all(torch.equal(each.to(dtype).float(), each) for each in weights):
            return weights.to(dtype)
    return weights


def _code_bytes(matrix: PackedWeight) -> Tensor:
    """Returns the codes as uint8 `[experts, outputs, bytes]`, in the order of their inputs."""
    bits = CODE_BITS[matrix.format]
    # From [experts, blocks, outputs, 16] of int16 to [experts, outputs, blocks, low or high, 16].
    octets = matrix.values.view(torch.uint8).unflatten(3, (BLOCK_WORDS, 2)).permute(0, 2, 1, 4, 3)
    if bits == 4:
        even, odd = octets[..., 0::2], octets[..., 1::2]
        octets = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 0xF0], dim=4)
    inputs = matrix.shape[2] + -matrix.shape[2] % INPUT_UNIT
    return torch.flatten(octets, 2)[..., : inputs * bits // 8].contiguous()


def _by_panel(groups: Tensor | None, width: int) -> Tensor | None:
    """Takes `[experts, groups, outputs]` to `[experts, panels, groups, width]`."""
    if groups is None:
        return None
    padded = F.pad(groups, (0, -groups.shape[2] % width))
    return torch.unflatten(padded, 2, (-1, width)).transpose(1, 2).contiguous()

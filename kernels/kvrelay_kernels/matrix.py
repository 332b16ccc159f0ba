"""The one layout in which the GEMM kernel reads weights, whichever checkpoint they came from.

A weight is a code of 4 or 8 bits, times the scale of its group: a run of inputs to one output.
Codes are packed in 16-bit words, in blocks of 16 words for each output. Field `j` of a block's word
`i` is the block's input `16 * j + i`. So one field of a block is one tensor-core operand, and the
kernel never moves a value between threads.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

# fp8 is E4M3. An int4 code counts up from its group's zero point. An int8 code does
# so from 128. mxfp4 and nvfp4 are E2M1.
Format = Literal["plain", "fp8", "int4", "int8", "mxfp4", "nvfp4"]
# "direct": a scale for each group: float32 for fp8 and int8, the model's dtype for int4, and a byte
# for the others, which is E8M0 for mxfp4 and E4M3 for nvfp4.
# "offsets": those exponents less their expert's base, two outputs to a byte, the even one low.
ScaleLayout = Literal["direct", "offsets"]

CODE_BITS = {"fp8": 8, "int4": 4, "int8": 8, "mxfp4": 4, "nvfp4": 4}
BLOCK_WORDS = 16  # and every group is a multiple of this many inputs
STEP_INPUTS = 64  # the kernel takes this many at a time, so codes are padded to a multiple
INT4_MIDDLE = 8  # the zero point of a matrix that has no `zeros`
INT8_MIDDLE = 128
MAX_OFFSET = 15


@dataclass(frozen=True)
class PackedWeight:
    """A weight is a stack of matrices, one for each expert. A dense layer is a stack of one."""

    format: Format
    shape: tuple[int, int, int]  # experts, outputs, inputs
    values: Tensor  # plain: [experts, outputs, inputs]; else int16 [experts, blocks, outputs, 16]
    group_size: int = 0
    scales: Tensor | None = None  # [experts, groups, outputs], or half as wide for "offsets"
    zeros: Tensor | None = None  # uint8 [experts, groups, outputs]
    scale_layout: ScaleLayout = "direct"
    bases: Tensor | None = None  # uint8 [experts]
    factors: Tensor | None = None  # float32 [experts, outputs], which multiply nvfp4's scales

    @classmethod
    def plain(cls, weights: Tensor) -> "PackedWeight":
        experts, outputs, inputs = weights.shape
        return cls("plain", (experts, outputs, inputs), weights)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def weights(self) -> Tensor:
        """Returns a plain matrix's `[experts, outputs, inputs]`, in the dtype that holds them."""
        return self.values

    def map(self, change: Callable[[Tensor], Tensor]) -> "PackedWeight":
        return replace(self, **{name: change(each) for name, each in self.tensors.items()})  # type: ignore[arg-type]

    def check(self, x: Tensor) -> None:
        """Raises ValueError unless the tensors are as the metadata says, and can multiply `x`.

        The kernel computes its own addresses, so it would read any other layout as garbage.
        """
        what = f"a {self.format} matrix {list(self.shape)} with {self.scale_layout} scales"
        if x.ndim != 2 or x.shape[1] != self.shape[2] or not x.is_contiguous():
            raise ValueError(f"{what} takes contiguous rows of {self.shape[2]}, not {x.shape}")
        can_pack = self.format == "mxfp4" and self.shape[1] % 2 == 0
        if self.scale_layout not in (("direct", "offsets") if can_pack else ("direct",)):
            raise ValueError(f"{what} cannot be: only pairs of mxfp4 outputs may have offsets")
        if self.format != "plain" and (self.group_size <= 0 or self.group_size % BLOCK_WORDS):
            raise ValueError(f"{what} cannot have groups of {self.group_size}")
        expected, tensors = self._expected(x.dtype), self.tensors
        if tensors.keys() != expected.keys():
            raise ValueError(f"{what} has {', '.join(expected)}, not {', '.join(tensors)}")
        for name, (dtype, shape) in expected.items():
            tensor = tensors[name]
            if tensor.dtype != dtype or tensor.shape != shape:
                raise ValueError(
                    f"the {name} of {what} must be {dtype} {list(shape)}, "
                    f"not {tensor.dtype} {list(tensor.shape)}"
                )
            if tensor.device != x.device or not tensor.is_contiguous():
                raise ValueError(f"the {name} of {what} must be contiguous, and on {x.device}")

    def _expected(self, dtype: torch.dtype) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        if self.format == "plain":
            return {"values": (dtype, self.shape)}
        experts, outputs, inputs = self.shape
        blocks = padded(inputs) * CODE_BITS[self.format] // (16 * BLOCK_WORDS)
        groups = -(-inputs // self.group_size)
        expected = {
            "values": (torch.int16, (experts, blocks, outputs, BLOCK_WORDS)),
            "scales": (scale_dtype(self.format, dtype), (experts, groups, outputs)),
        }
        if self.format == "int4" and self.zeros is not None:
            expected["zeros"] = torch.uint8, (experts, groups, outputs)
        if self.format == "nvfp4":
            expected["factors"] = torch.float32, (experts, outputs)
        if self.scale_layout == "offsets":
            expected["scales"] = torch.uint8, (experts, groups, outputs // 2)
            expected["bases"] = torch.uint8, (experts,)
        return expected


def scale_dtype(format: Format, dtype: torch.dtype) -> torch.dtype:
    """`dtype` is the activations'."""
    return {"fp8": torch.float32, "int8": torch.float32, "int4": dtype}.get(format, torch.uint8)


def padded(inputs: int) -> int:
    return -(-inputs // STEP_INPUTS) * STEP_INPUTS


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Packs uint8 `[outputs, inputs]` to one expert's `[blocks, outputs, 16]`."""
    inputs = codes.shape[1]
    fields = F.pad(codes, (0, padded(inputs) - inputs)).unflatten(1, (-1, 16 // bits, BLOCK_WORDS))
    words = torch.zeros_like(fields[:, :, 0], dtype=torch.int16)
    for index, field in enumerate(fields.unbind(2)):
        words |= field.to(torch.int16) << index * bits
    return words.transpose(0, 1).contiguous()


def top_aligned_codes(words: Tensor, bits: int) -> Tensor:
    """Int16 `[padded inputs, outputs]`, each with its code in the top bits and others below."""
    shifts = torch.arange(16 - bits, -1, -bits, dtype=torch.int16, device=words.device)
    return (words.mT.contiguous()[:, None] << shifts[:, None, None]).flatten(0, 2)


def pack_scales(matrix: PackedWeight) -> PackedWeight:
    """The same weights with half the bytes of scales, or `matrix` if they would not be the same.

    A group of zeros is zero at any scale, so its exponent may lie outside the span, and is then
    moved to the nearer end.
    """
    _, outputs, inputs = matrix.shape
    if matrix.format != "mxfp4" or matrix.scale_layout == "offsets" or outputs % 2:
        return matrix
    assert matrix.scales is not None
    bases, offsets = [], []
    for words, exponents in zip(matrix.values, matrix.scales.int(), strict=True):
        magnitudes = top_aligned_codes(words, 4)[:inputs] & 0x7000
        magnitudes = F.pad(magnitudes, (0, 0, 0, -inputs % matrix.group_size))
        is_live = magnitudes.unflatten(0, (-1, matrix.group_size)).amax(1) > 0
        is_narrow = exponents.max() - exponents.min() <= MAX_OFFSET
        spanned = exponents if is_narrow else exponents[is_live]
        base, top = map(int, spanned.aminmax()) if spanned.numel() else (0, 0)
        if top - base > MAX_OFFSET:
            return matrix
        offset = (exponents - base).clamp(0, MAX_OFFSET).to(torch.uint8)
        bases.append(base)
        offsets.append(offset[:, 0::2] | offset[:, 1::2] << 4)
    return replace(
        matrix,
        scale_layout="offsets",
        scales=torch.stack(offsets),
        bases=matrix.scales.new_tensor(bases),
    )


def expand_scales(matrix: PackedWeight, expert: int, outputs: slice = slice(None)) -> Tensor:
    """Returns one expert's scales as `[groups, outputs]`, whatever their layout."""
    assert matrix.scales is not None
    if matrix.bases is None:
        return matrix.scales[expert, :, outputs]
    start, stop, _ = outputs.indices(matrix.shape[1])
    offsets = matrix.scales[expert, :, start // 2 : stop // 2].to(torch.int16)
    # Each offset moves to a byte of its own.
    return ((offsets | offsets << 4) & 0x0F0F).view(torch.uint8) + matrix.bases[expert]

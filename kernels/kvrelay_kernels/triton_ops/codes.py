"""How the GEMM turns a `PackedWeight`'s words and scales into weights, within registers."""

import triton
import triton.language as tl

from kvrelay_kernels.matrix import INT4_MIDDLE, INT8_MIDDLE
from kvrelay_kernels.triton_ops.kv_format import decode

MIDDLE, BYTE_MIDDLE = tl.constexpr(INT4_MIDDLE), tl.constexpr(INT8_MIDDLE)
BOTH_HALVES = tl.constexpr(0x10001)  # words are read two at a time


@triton.jit
def _move(
    words: tl.tensor, SOURCE: tl.constexpr, TARGET: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """`BITS` bits of each half of a word, moved from one place to another, and zeros around."""
    moved = words << (TARGET - SOURCE) if TARGET >= SOURCE else words >> (SOURCE - TARGET)
    return moved & ((((1 << BITS) - 1) << TARGET) * BOTH_HALVES)


@triton.jit
def _as_halves(
    words: tl.tensor, FIELD: tl.constexpr, FORMAT: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """A field's codes as 16-bit floats, made two at a time from bits, since conversions are slow.

    An integer's code becomes the low end of a mantissa. A float keeps its own exponent's bias.
    """
    MANTISSA: tl.constexpr = HALF.fp_mantissa_width
    IS_INTEGER: tl.constexpr = FORMAT == "int4" or FORMAT == "int8"
    lead: tl.constexpr = (HALF.exponent_bias + MANTISSA) << MANTISSA if IS_INTEGER else 0
    if FORMAT == "int4":
        both = _move(words, 4 * FIELD, 0, 4)
    elif FORMAT == "int8":  # Its scales are float32, so this is float16, which has the room.
        both = _move(words, 8 * FIELD, 0, 8)
    elif FORMAT == "fp8":
        both = _move(words, 8 * FIELD + 7, 15, 1) | _move(words, 8 * FIELD, MANTISSA - 3, 7)
    else:
        both = _move(words, 4 * FIELD + 3, 15, 1) | _move(words, 4 * FIELD, MANTISSA - 1, 3)
    halves = tl.interleave(both.to(tl.uint16), (both >> 16).to(tl.uint16))
    return (halves | lead).to(HALF, bitcast=True)


@triton.jit
def dequantize(
    words: tl.tensor, scale: tl.tensor, zero: tl.tensor, FIELD: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Returns the dtype of `scale`, whose product is the only step that rounds."""
    HALF: tl.constexpr = tl.bfloat16 if scale.dtype == tl.bfloat16 else tl.float16
    codes = _as_halves(words.to(tl.uint32, bitcast=True), FIELD, FORMAT, HALF)
    if FORMAT == "int4":
        codes -= zero.to(HALF) + (1 << HALF.fp_mantissa_width)
    elif FORMAT == "int8":
        codes -= BYTE_MIDDLE + (1 << HALF.fp_mantissa_width)
    else:
        codes *= 2.0 ** (HALF.exponent_bias - (7 if FORMAT == "fp8" else 1))
    return codes.to(scale.dtype) * scale


@triton.jit
def load_group(
    scales: tl.tensor,
    zeros: tl.tensor,
    base: tl.tensor,
    group: tl.tensor,
    outputs: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Scales and zero points as they are stored, since to convert them is to wait for them."""
    if base is not None:
        scale = tl.load(scales + group * (OUTPUTS // 2) + outputs // 2)
    else:
        scale = tl.load(scales + group * OUTPUTS + outputs)
    if zeros is None:
        zero = tl.full(outputs.shape, MIDDLE, tl.uint8)
    else:
        zero = tl.load(zeros + group * OUTPUTS + outputs)
    return scale, zero


@triton.jit
def float_scale(
    scale: tl.tensor, base: tl.tensor, outputs: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    if base is not None:
        scale = base + ((scale.to(tl.int32) >> (outputs % 2 * 4)) & 15)
    if FORMAT == "mxfp4":
        # An exponent of 0 stands for 2**-127, which float32 holds as a subnormal.
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        if tl.bfloat16 == DTYPE:  # float16 has too few exponents
            scale = scale.to(DTYPE)
    if FORMAT == "nvfp4":
        scale = decode(scale, DTYPE)
    return scale

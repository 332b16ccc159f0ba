"""Keys and values as the pool holds them: in the model's dtype, or as 8-bit floats (e4m3).

Kernels see an 8-bit pool as bytes, since Triton refuses the e4m3 type on GPUs before sm_89.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq


def for_kernels(kv: Tensor) -> Tensor:
    return kv.view(torch.uint8) if kv.dtype == torch.float8_e4m3fn else kv


@triton.jit
def encode(x: tl.tensor, stored: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest value of the pool's type, and to ±448 from beyond e4m3's range."""
    if stored == tl.uint8:
        x = x.to(tl.float32)
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        # Drop 20 bits of the fraction, with ties to even, and move the exponent's bias to 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # The last bit of a float32 near 2^14 is worth 2^-9, the step between subnormals.
        subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        x = tl.where(size < 2.0**-6, subnormal, normal) | sign
    return x.to(stored)


@triton.jit
def decode(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.uint8:
        if cuda_capability_geq(8, 9):
            x = x.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            # The same fields in a float16, whose exponent's bias is 8 more.
            bits = x.to(tl.uint16)
            bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
            x = bits.to(tl.float16, bitcast=True) * 256
        if dtype == tl.bfloat16:
            # Float32 converts to bfloat16 in pairs. Float16 does so singly, on a slower unit.
            x = x.to(tl.float32)
    return x.to(dtype)

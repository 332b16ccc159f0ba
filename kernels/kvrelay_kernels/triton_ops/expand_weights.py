"""A quantized product for many rows: the weights are expanded once, and cuBLAS multiplies them.

The fused GEMM dequantizes each weight again for every tile of rows. Both ways round a weight to the
same value, so they differ only in the order of their sums. nvfp4 is the exception: the
fused GEMM applies its factors to the sums, and so rounds no weight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay_kernels.matrix import BLOCK_WORDS, STEP_INPUTS, PackedWeight
from kvrelay_kernels.triton_ops.codes import dequantize, float_scale, load_group

MAX_SCRATCH_BYTES = 256 * 2**20
BLOCK_OUTPUTS = 128

WORDS, STEP = tl.constexpr(BLOCK_WORDS), tl.constexpr(STEP_INPUTS)


@triton.jit(do_not_specialize=["first_output"])
def _expand_weights(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bases: tl.tensor,
    factors: tl.tensor,
    scratch: tl.tensor,
    first_output: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS_BLOCK: tl.constexpr,
) -> None:
    """A program expands one step of inputs for a block of outputs. `scratch` is [slab, INPUTS]."""
    DTYPE: tl.constexpr = scratch.dtype.element_ty
    FIELDS: tl.constexpr = 2 if FORMAT == "fp8" or FORMAT == "int8" else 4
    step, rows = tl.program_id(0), tl.program_id(1) * OUTPUTS_BLOCK + tl.arange(0, OUTPUTS_BLOCK)
    is_real = first_output + rows < OUTPUTS
    outputs = tl.minimum(first_output + rows, OUTPUTS - 1)
    base = None if bases is None else tl.load(bases).to(tl.int32)
    for part in tl.static_range(STEP // WORDS):
        start = step * STEP + part * WORDS
        if part % FIELDS == 0:
            first_words = (start // (FIELDS * WORDS) * OUTPUTS + outputs) * (WORDS // 2)
            words = tl.load(values + first_words[:, None] + tl.arange(0, WORDS // 2)[None, :])
        group = tl.minimum(start, INPUTS - 1) // GROUP
        scale, zero = load_group(scales, zeros, base, group, outputs, OUTPUTS)
        scale = float_scale(scale, base, outputs, FORMAT, DTYPE)
        weights = dequantize(words, scale[:, None], zero[:, None], part % FIELDS, FORMAT)
        if factors is not None:
            weights = weights.to(tl.float32) * tl.load(factors + outputs)[:, None]
        inputs = start + tl.arange(0, WORDS)[None, :]
        mask = is_real[:, None] & (inputs < INPUTS)
        tl.store(scratch + rows[:, None] * INPUTS + inputs, weights.to(DTYPE), mask=mask)


def expanded_matmul(x: Tensor, matrix: PackedWeight) -> Tensor:
    """Multiplies `x`, `[rows, inputs]`, by a slab of outputs at a time, which bounds the scratch.

    The scratch is an ordinary temporary, so a CUDA graph keeps it in the graph's own pool.
    """
    matrix.check(x)
    _, outputs, inputs = matrix.shape
    most_blocks = max(1, MAX_SCRATCH_BYTES // (BLOCK_OUTPUTS * inputs * x.element_size()))
    scratch = x.new_empty(min(outputs, most_blocks * BLOCK_OUTPUTS), inputs)
    out = x.new_empty(len(x), outputs)
    for first in range(0, outputs, len(scratch)):
        slab = scratch[: outputs - first]
        _expand_weights[triton.cdiv(inputs, STEP_INPUTS), triton.cdiv(len(slab), BLOCK_OUTPUTS)](
            matrix.values.view(torch.int32),
            matrix.scales,
            matrix.zeros,
            matrix.bases,
            matrix.factors,
            slab,
            first,
            FORMAT=matrix.format,
            GROUP=matrix.group_size,
            OUTPUTS=outputs,
            INPUTS=inputs,
            OUTPUTS_BLOCK=BLOCK_OUTPUTS,
        )
        torch.mm(x, slab.T, out=out[:, first : first + len(slab)])
    return out

"""The compiled CPU back end. `kvrelay_kernels.Kernels` documents each op.

A row's result has the same bits in any batch and on any number of threads. Masks involve no
arithmetic, and are the reference's.
"""

from kvrelay_kernels.cpu.build import BuildError, compiler_version
from kvrelay_kernels.cpu.graphs import NotRecordableError, capture
from kvrelay_kernels.cpu.library import native
from kvrelay_kernels.cpu.ops import (
    activate,
    add_lora,
    add_rms_norm,
    batched_linear,
    embed,
    gated_delta,
    gather_pages,
    linear,
    mix_experts,
    new_pool,
    paged_attention,
    quantized_matmul,
    rope_and_store,
    sample,
    scatter_pages,
    silu_and_multiply,
)
from kvrelay_kernels.cpu.panels import lay_out
from kvrelay_kernels.reference import apply_masks

__all__ = [
    "BuildError",
    "NotRecordableError",
    "activate",
    "add_lora",
    "add_rms_norm",
    "apply_masks",
    "batched_linear",
    "capture",
    "describe",
    "embed",
    "gated_delta",
    "gather_pages",
    "instructions",
    "lay_out",
    "linear",
    "mix_experts",
    "new_pool",
    "paged_attention",
    "quantized_matmul",
    "rope_and_store",
    "sample",
    "scatter_pages",
    "silu_and_multiply",
]


def instructions() -> str:
    """Names the instruction set in use, and builds the kernels if need be. Raises BuildError."""
    return str(native().instructions().decode())


def describe() -> str:
    """Raises BuildError."""
    return f"{instructions()}, built by {compiler_version()}"

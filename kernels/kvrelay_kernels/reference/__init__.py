"""The plain torch back end. `kvrelay_kernels.Kernels` documents each op."""

from kvrelay_kernels.reference.attention import paged_attention
from kvrelay_kernels.reference.delta import gated_delta
from kvrelay_kernels.reference.gemm import (
    batched_linear,
    embed,
    lay_out,
    linear,
    mix_experts,
    quantized_matmul,
)
from kvrelay_kernels.reference.layers import (
    activate,
    add_rms_norm,
    rope_and_store,
    silu_and_multiply,
)
from kvrelay_kernels.reference.lora import add_lora
from kvrelay_kernels.reference.masks import apply_masks
from kvrelay_kernels.reference.pages import gather_pages, new_pool, scatter_pages
from kvrelay_kernels.reference.sampling import sample

__all__ = [
    "activate",
    "add_lora",
    "add_rms_norm",
    "apply_masks",
    "batched_linear",
    "embed",
    "gated_delta",
    "gather_pages",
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

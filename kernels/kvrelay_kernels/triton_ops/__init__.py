"""The Triton back end. `kvrelay_kernels.Kernels` documents each op."""

from kvrelay_kernels.reference import batched_linear, embed, lay_out, new_pool
from kvrelay_kernels.triton_ops.attention import paged_attention
from kvrelay_kernels.triton_ops.delta import gated_delta
from kvrelay_kernels.triton_ops.experts import mix_experts
from kvrelay_kernels.triton_ops.gemm import linear, quantized_matmul
from kvrelay_kernels.triton_ops.layers import (
    activate,
    add_rms_norm,
    rope_and_store,
    silu_and_multiply,
)
from kvrelay_kernels.triton_ops.lora import add_lora
from kvrelay_kernels.triton_ops.masks import apply_masks
from kvrelay_kernels.triton_ops.pages import gather_pages, scatter_pages
from kvrelay_kernels.triton_ops.sampling import sample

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

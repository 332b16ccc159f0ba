"""The ops that prefill and decode run: Triton kernels, compiled CPU kernels, and reference ops.

The reference ops are plain torch. The kernels are tested against them, and they run anywhere.
"""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Literal, Protocol, cast

import torch
from torch import Tensor

import kvrelay_compat  # noqa: F401  (adds the names of earlier releases)
from kvrelay_kernels.batch import RaggedBatch, SamplingBatch
from kvrelay_kernels.lora import LoraWeights
from kvrelay_kernels.matrix import PackedWeight
from kvrelay_kernels.options import (
    USUAL_ATTENTION,
    USUAL_EXPERTS,
    Activation,
    AttentionOptions,
    ExpertOptions,
)
from kvrelay_kernels.states import DeltaWeights, StateBatch

Backend = Literal["triton", "cpu", "torch"]


class Kernels(Protocol):
    """Every back end provides these ops.

    The KV pool is `[layers, 2, pages, page_size, kv_heads, head_dim]`, keys before values.
    A `kv` argument is one layer of it. A pool that holds keys alone has 1 in place of the 2.
    """

    def lay_out(self, matrix: PackedWeight, dtype: torch.dtype) -> PackedWeight:
        """Returns the matrix as this back end reads it best, for activations of `dtype`.

        A plain matrix may come in a narrower dtype. Only this back end can use the result.
        """

    def new_pool(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Returns an unfilled KV pool, with the strides that this back end reads best."""

    def embed(self, tokens: Tensor, matrix: PackedWeight, dtype: torch.dtype) -> Tensor:
        """Returns `[tokens, inputs]`: the row of a plain stack of one that each token names."""

    def linear(self, x: Tensor, matrix: PackedWeight, bias: Tensor | None = None) -> Tensor:
        """Returns `x`, which is `[rows, inputs]`, times the transpose of a stack of one."""

    def batched_linear(self, x: Tensor, matrix: PackedWeight) -> Tensor:
        """Returns each of `x`, `[stack, rows, inputs]`, times its plain matrix's transpose."""

    def add_lora(self, x: Tensor, out: Tensor, weights: LoraWeights, tiles: Tensor) -> None:
        """Adds each tile's adapter, applied to its rows of `x`, to the same rows of `out`.

        On CPU the weights are float32, whatever the dtype of the rows.
        """

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the RMS norm of `x + residual`, and that sum."""

    def rope_and_store(
        self,
        qkv: Tensor,
        kv: Tensor,
        batch: RaggedBatch,
        cos_sin: Tensor,
        qk_norm: Tensor | None,
        eps: float,
    ) -> Tensor:
        """Norms and rotates queries and keys, stores keys and values, and returns the queries.

        `qkv` is `[tokens, heads + 2 * kv_heads, head_dim]`, with no values if the pool has none.
        `cos_sin` is float32 `[positions, 2, pairs]`, and rotates the first `2 * pairs` elements.
        `qk_norm` is the queries' and keys' `[2, head_dim]` weights; a third row is the values'.
        """

    def paged_attention(
        self,
        queries: Tensor,
        kv: Tensor,
        batch: RaggedBatch,
        window: int | None,
        *,
        options: AttentionOptions = USUAL_ATTENTION,
    ) -> Tensor:
        """Causal attention of each query to the last `window` keys of its sequence, or to all."""

    def gated_delta(
        self, qkvz: Tensor, gates: Tensor, states: Tensor, batch: StateBatch, weights: DeltaWeights
    ) -> Tensor:
        """Runs a gated delta net: its convolution, its recurrence and its gated norm.

        A row of `qkvz` has a token's queries, keys, values and output gates, and one of `gates` its
        logits of beta and then its time steps. `states` is float32 `[slots, key_heads, floats]`.
        Returns `[tokens, value_heads * value_dim]`.
        """

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Each row's first half is the gate, and its second what the gate multiplies."""

    def silu_and_multiply(self, gate_up: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""

    def quantized_matmul(self, x: Tensor, matrix: PackedWeight) -> Tensor:
        """`x` times the transpose of a stack of one. Raises ValueError for a wrong layout."""

    def mix_experts(
        self,
        x: Tensor,
        logits: Tensor,
        gate_up: PackedWeight,
        down: PackedWeight,
        top_k: int,
        normalize: bool,
        slots: Tensor | None = None,
        options: ExpertOptions = USUAL_EXPERTS,
    ) -> Tensor:
        """Sends each row through the MLPs of the `top_k` experts with its highest `logits`.

        Their outputs are weighted by a softmax: over those chosen if `normalize`, else over all.
        A row with a negative slot is padding, and its output may be anything.
        """

    def gather_pages(self, pool: Tensor, pages: Tensor) -> Tensor:
        """Copies pages out as `[pages, layers, 2, page_size, kv_heads, head_dim]`."""

    def scatter_pages(self, pool: Tensor, pages: Tensor, data: Tensor) -> None:
        """Undoes `gather_pages`."""

    def apply_masks(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """Sets row `rows[i]` to minus infinity where a token's bit in int32 `masks[i]` is 0."""

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Draws a token from each row of float32 logits; a pure function of its arguments."""


def load_kernels(backend: Backend) -> Kernels:
    # Imported on demand: Triton is slow to import and exists only on Linux.
    if backend == "triton":
        from kvrelay_kernels import triton_ops

        return triton_ops
    if backend == "cpu":
        from kvrelay_kernels import cpu

        return cpu

    from kvrelay_kernels import reference

    return reference


def complete(kernels: Kernels) -> Kernels:
    """Gives a back end the reference's version of each op that it lacks, so that it can run."""
    if hasattr(kernels, "lay_out"):
        return kernels

    from kvrelay_kernels import reference

    ops = {name: getattr(kernels, name, getattr(reference, name)) for name in reference.__all__}
    ops["mix_experts"] = lambda *given, slots=None, options=USUAL_EXPERTS: (
        kernels.mix_experts(*given)
        if options is USUAL_EXPERTS
        else partial(reference.mix_experts, options=options)(*given)
    )
    ops["paged_attention"] = lambda *given, options=USUAL_ATTENTION: (
        kernels.paged_attention(*given)
        if options is USUAL_ATTENTION
        else reference.paged_attention(*given, options=options)
    )
    return cast(Kernels, SimpleNamespace(**ops))

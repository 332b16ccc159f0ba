"""The recurrent layers' pool on the device, and their own description of each step."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kvrelay.device import stage
from kvrelay_kernels.batch import RaggedBatch, Span
from kvrelay_kernels.states import NULL_SLOT, StateLayout, StateSpan


class StatePool:
    def __init__(self, pool: Tensor) -> None:
        self.pool = pool
        self._layouts: dict[int, StateLayout] = {}  # of the graphs, by their tokens
        self._packed = Tensor()  # every graph's input
        self.clear_null_page()

    def clear_null_page(self) -> None:
        self.pool[:, :, NULL_SLOT].zero_()

    def prepare_graphs(self, sizes: Sequence[int], sequences: int, max_page_ids: int) -> None:
        """Until a step is packed, a graph finds no span."""
        self._layouts = {size: StateLayout(size, min(size, sequences)) for size in sizes}
        ints = self._layouts[max(sizes)].size
        self._packed = torch.zeros(ints, dtype=torch.int32, device=self.pool.device)

    def graph_batch(self, batch: RaggedBatch) -> RaggedBatch:
        return replace(batch, states=self._layouts[len(batch.tokens)].view(self._packed))

    def pack(
        self,
        batch: RaggedBatch,
        spans: Sequence[Span],
        tables: Sequence[Sequence[int]],
        *,
        for_graph: bool,
    ) -> RaggedBatch | None:
        """Returns the step's batch, or for a graph puts it in place.

        Without `tables`, each span begins from zeros and stores nothing.
        """
        described = []
        for span, (source, *rest) in zip(spans, tables or [[NULL_SLOT]] * len(spans), strict=True):
            stores = [
                (at - span.start, slot) for at, slot in zip(rest[::2], rest[1::2], strict=True)
            ]
            described.append(StateSpan(len(span.tokens), source, stores))
        size = len(batch.tokens)
        layout = self._layouts[size] if for_graph else StateLayout(size, len(spans))
        staged = stage(layout.pack(described), self.pool.device)
        if for_graph:
            self._packed[: len(staged)].copy_(staged, non_blocking=True)
            return None
        return replace(batch, states=layout.view(staged.to(self.pool.device, non_blocking=True)))

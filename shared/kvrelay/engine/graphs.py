"""Graphs of the forward pass, one for each bucket of total tokens in a step.

Lengths are read from device memory, so a bucket's graph serves any mix of sequences: decoding,
prompt tails, or both. Sampling stays outside. In a small step even a launch that finds no work is a
cost, so the smaller buckets also have graphs that leave out the rarer attention kernels.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay_kernels.batch import BatchLayout, Ints, Launches, RaggedBatch

BUCKETS = (1, 2, 4, 8, 16, 24, 32, *range(48, 129, 16), *range(160, 257, 32), 320, 384, 448, 512)
MAX_TRIMMED_TOKENS = 128
# On CPU a row of padding costs as much as any other, so each size has a graph of its own.
CPU_BUCKETS = tuple(range(1, 17))

# Runs a forward pass over fixed buffers. Its result is valid until any graph's next replay.
Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]


class CaptureError(RuntimeError):
    """A forward pass ran eagerly but could not be captured, so eager steps still work."""


class Graph(NamedTuple):
    layout: BatchLayout
    replay: Replay
    trimmed: tuple[Replay, ...] = ()  # by `Launches`, for steps that need only those

    def replay_for(self, packed: Ints) -> Tensor:
        """Replays the graph with the fewest launches that serves the step."""
        launches = self.layout.launches(packed)
        return self.trimmed[launches]() if launches < len(self.trimmed) else self.replay()


def cuda_capture() -> Capture:
    """Captures into one memory pool, which is safe because graphs never run at the same time."""
    # Destroying an old graph later would free the cuBLAS workspace that the new ones use.
    gc.collect()
    memory = torch.cuda.graph_pool_handle()

    def capture(forward: Replay) -> Replay:
        forward()  # kernels cannot be compiled or loaded during a capture
        stream = torch.cuda.current_stream()
        try:
            graph = torch.cuda.CUDAGraph()
            with _collector_paused(), torch.cuda.graph(graph, pool=memory):
                output = forward()
        except Exception as error:
            # When ending a capture raises, torch stays on the capture's stream, and its allocator
            # may go on deferring frees. The second call raises if the allocator needs no telling.
            torch.cuda.set_stream(stream)
            with suppress(RuntimeError):
                torch.cuda.memory._cuda_endAllocateToPool(torch.cuda.current_device(), memory)  # type: ignore[attr-defined]
            # Ending a broken capture raises a second error, which hides the cause.
            raise CaptureError(str(error.__context__ or error)) from error

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A finalizer that calls CUDA during a capture would invalidate it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class StepGraphs:
    def __init__(
        self,
        forward: Callable[[RaggedBatch], Tensor],
        capture: Capture,
        layouts: list[BatchLayout],
        max_page_ids: int,
        device: torch.device,
        max_trimmed_tokens: int = MAX_TRIMMED_TOKENS,
    ) -> None:
        size = layouts[-1].header_size + max_page_ids
        self.packed = torch.zeros(size, dtype=torch.int32, device=device)  # every graph's input
        self._graphs: list[Graph] = []

        def run(layout: BatchLayout, launches: Launches) -> Tensor:
            return forward(layout.view(self.packed, launches))

        for layout in reversed(layouts):  # largest first, so that the rest reuse its memory
            layout.view(self.packed.zero_()).slots.fill_(-1)  # a step of nothing but padding
            most = Launches.LONG_TILES if layout.num_long_tiles else Launches.MERGE
            replay = capture(partial(run, layout, most))
            fewer = list(Launches)[: most if layout.num_tokens <= max_trimmed_tokens else 0]
            trimmed = tuple(capture(partial(run, layout, launches)) for launches in fewer)
            self._graphs.insert(0, Graph(layout, replay, trimmed))

    def find(self, num_tokens: int) -> Graph | None:
        """Returns the smallest graph with room for a step."""
        index = bisect_left(self._graphs, num_tokens, key=lambda graph: graph.layout.num_tokens)
        return self._graphs[index] if index < len(self._graphs) else None

"""Runs steps on the device, and owns the KV pool.

Every read and write of the pool is queued by the step loop, on one stream. So a page may be
published or reused as soon as the last work that touches it has been launched.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from kvrelay.device import stage, upload
from kvrelay.engine.graphs import BUCKETS, CPU_BUCKETS, MAX_TRIMMED_TOKENS, Capture, StepGraphs
from kvrelay.engine.images import Embeddings, ImageEmbeddings
from kvrelay.engine.mtp import HiddenStates
from kvrelay.engine.scheduler import Chunk, S
from kvrelay.engine.state_pool import StatePool
from kvrelay.engine.window_pool import WindowPool
from kvrelay.kvcache.sparse import SlotStore, SparseCache
from kvrelay.kvcache.states import StateCache
from kvrelay.kvcache.windows import WindowCache
from kvrelay.models.base import CausalLM, ForwardBatch, Model
from kvrelay.models.vision import VisionTower
from kvrelay.protocol.messages import Capacity, Fingerprint
from kvrelay.weights.lora import AdapterSlots
from kvrelay.weights.shard import width
from kvrelay_kernels import cpu
from kvrelay_kernels.batch import BatchLayout, RaggedBatch, Span, pack_step
from kvrelay_kernels.lora import most_tiles, pack_tiles
from kvrelay_kernels.tiles import USUAL_SMS


def spans_of(chunks: Iterable[Chunk[S]]) -> list[Span]:
    spans = []
    for sequence, start, end in chunks:
        assert sequence.lease is not None
        spans.append(Span(sequence.tokens[start:end], start, sequence.lease.pages))
    return spans


def resolve_placeholders(tokens: Tensor, sampled: Tensor) -> Tensor:
    """Replaces each placeholder `~row` with the token that `row` of the previous step sampled."""
    return torch.where(tokens < 0, sampled[(~tokens).clamp(min=0)], tokens)


class ModelRunner:
    def __init__(
        self,
        model: Model,
        fingerprint: Fingerprint,
        capacity: Capacity,
        *,
        kv_only: bool,
        tower: VisionTower | None = None,
        adapters: AdapterSlots | None = None,
    ) -> None:
        self.model, self.adapters = model, adapters
        self.config = config = model.config
        self.fingerprint = fingerprint
        self.capacity = capacity
        self.page_size = fingerprint.page_size
        self.device = model.device
        heads, kv_heads = width(model.shard.heads(config)), width(model.shard.kv_heads(config))
        self.pool = self._new_pool(0)
        self.page_shapes = [group.page_shape(self.page_size) for group in config.cache_groups]
        self.page_shape = self.page_shapes[0]
        self._group, self._kv_heads = heads // kv_heads, kv_heads
        self._sms = USUAL_SMS
        if self.device.type == "cuda":
            self._sms = torch.cuda.get_device_properties(self.device).multi_processor_count
        self._second: WindowPool | StatePool | None = None
        if config.recurrent_group:
            self._second = StatePool(self._new_pool(1))
        elif config.cache_groups[1:]:
            pool, heads = self._new_pool(1), width(model.shard.heads(config.of_group(1)))
            self._second = WindowPool(pool, heads // pool.shape[4], self._sms)
        shaped = zip(self.page_shapes, self.pools, strict=True)
        self.group_bytes = [math.prod(shape) * pool.element_size() for shape, pool in shaped]
        self.snapshot_bytes = self.group_bytes[1] if config.recurrent_group else 0
        # This is the most that one page's tokens can take.
        self.page_bytes = sum(self.group_bytes) - self.snapshot_bytes
        self.max_length = min(config.context_length, capacity.pages * self.page_size)
        self._max_page_ids = capacity.sequences * -(-self.max_length // self.page_size)
        self.images = ImageEmbeddings(tower, model, capacity.step_tokens) if tower else None
        self.hidden_states = HiddenStates(model, self.pool) if config.mtp_pool_layers else None
        self._kv_only = kv_only
        self._graphs: StepGraphs | None = None
        # Steps with adapters have graphs of their own, so that the others pay nothing for them.
        self._adapted_graphs: StepGraphs | None = None
        self._graph_tiles = Tensor()

    @property
    def pools(self) -> list[Tensor]:
        """Returns each cache group's."""
        return [self.pool, self._second.pool] if self._second else [self.pool]

    def new_sparse_cache(self, host: SlotStore | None = None, slots: int = 0) -> SparseCache | None:
        """Returns the bookkeeping for the second cache group's pool, if there is one."""
        if not self._second:
            return None
        group, pages = self.config.cache_groups[1], self._second.pool.shape[2]
        if group.is_recurrent:
            return StateCache(pages, self.page_size, host, slots)
        return WindowCache(group, pages, self.page_size, self.capacity.step_tokens, host, slots)

    def run(
        self,
        spans: Sequence[Span],
        sampled: Tensor | None = None,
        embeddings: Embeddings | None = None,
        tables: Sequence[Sequence[int]] = (),
        adapter_slots: Sequence[int] = (),
    ) -> Tensor:
        """Launches a step. Returns `[tokens, hidden]`, which is valid until the next launch.

        `sampled` is the previous step's `[rows]` of tokens, which the spans' placeholders name.
        `tables` are for the second cache group, as `Scheduler.reserve` gives them.
        `adapter_slots` has one for each span, if any has an adapter.
        """
        num_tokens = sum(len(span.tokens) for span in spans)
        graphs = self._adapted_graphs if adapter_slots else self._graphs
        graph = graphs.find(num_tokens) if graphs and not embeddings else None
        room = graph.layout if graph else None
        packed, layout = pack_step(
            spans, self.page_size, self._group, room, self._kv_heads, self._sms
        )
        staged = stage(packed, self.device)
        if graphs and graph:
            inputs = graphs.packed[: len(packed)].copy_(staged, non_blocking=True)
        else:
            inputs = staged.to(self.device, non_blocking=True)
        batch = layout.view(inputs)
        if sampled is not None:
            batch.tokens.copy_(resolve_placeholders(batch.tokens, sampled))
        second = None
        if self._second:
            second = self._second.pack(batch, spans, tables, for_graph=bool(graph))
        tiles = self._pack_tiles(spans, adapter_slots, room) if adapter_slots else None
        if graph:
            return graph.replay_for(packed)[:num_tokens]
        return self._forward(batch, embeddings, second, tiles)

    def run_mtp(
        self,
        spans: Sequence[Span],
        previous: Tensor,
        sampled: Tensor | None = None,
        *,
        needs_output: bool = True,
    ) -> Tensor:
        """Is `run` for the MTP layer, given `[tokens, hidden]` of each token's predecessor."""
        assert isinstance(self.model, CausalLM)
        packed, layout = pack_step(
            spans, self.page_size, self._group, None, self._kv_heads, self._sms
        )
        batch = layout.view(stage(packed, self.device).to(self.device, non_blocking=True))
        if sampled is not None:
            batch.tokens.copy_(resolve_placeholders(batch.tokens, sampled))
        return self.model.forward_mtp(ForwardBatch(batch, self.pool, None, needs_output), previous)

    def read_pages(self, pages: Sequence[int], group: int = 0) -> Tensor:
        """Returns a copy, as `[pages, *page_shape]`."""
        return self.model.kernels.gather_pages(
            self.pools[group], upload(pages, np.int32, self.device)
        )

    def write_pages(self, pages: Sequence[int], data: Tensor, group: int = 0) -> None:
        self.model.kernels.scatter_pages(
            self.pools[group], upload(pages, np.int32, self.device), data
        )

    def write_adapter(self, slot: int, ranks: dict[str, int], weights: Tensor) -> None:
        assert self.adapters is not None
        self.adapters.write(slot, ranks, weights.to(self.device, non_blocking=True))

    def warm_up(self, most_tokens: int | None = None) -> None:
        """Runs every variant of every kernel, so that no request waits for a compile.

        It scribbles on page 0, so it must come before any page is in use.
        """
        # On CPU nothing compiles, and one small step is enough to load the libraries.
        most = most_tokens or (self.capacity.step_tokens if self.device.type == "cuda" else 1)
        for spans in self.warm_up_steps(most):
            hidden = self.run(spans)
            if self.hidden_states:
                self.run_mtp(spans, hidden)
        if self.adapters:
            self.run([Span([0], 0, [0])], None, None, (), [0])
        for group in range(len(self.pools)):
            self.write_pages([0], self.read_pages([0], group), group)
        if self.images and self.device.type == "cuda":
            self.images.warm_up()

    def warm_up_steps(self, most_tokens: int) -> list[list[Span]]:
        """Returns steps with short and long tiles, and with each size of tile for the products."""

        def span(length: int) -> Span:
            length = min(length, most_tokens, self.max_length)
            return Span([0] * length, 0, [0] * -(-length // self.page_size))

        decodes = [[span(1)] * 2**power for power in range(most_tokens.bit_length())]
        groups = self._group, self.config.of_group(0 if self.snapshot_bytes else -1).group_size
        tail = span(BatchLayout.shortest_long_query(min(groups)))
        steps = [*decodes, [tail], [span(most_tokens)]]
        if self.pool.dtype == torch.float8_e4m3fn:
            # Long tiles use another kernel when a step has too many pages to expand.
            steps.append([tail._replace(pages=[0] * self._max_page_ids)])
        return steps

    def capture_graphs(self, capture: Capture) -> None:
        """If a capture raises, the runner keeps no graph and runs every step eagerly."""
        self._graphs = self._adapted_graphs = None
        # Decodes seldom need long tiles, so every bucket that they can fill has graphs without.
        full_batch = next(
            (each for each in BUCKETS if each >= self.capacity.sequences), BUCKETS[-1]
        )
        self._capture(capture, BUCKETS, max(full_batch, MAX_TRIMMED_TOKENS))

    def capture_cpu_graphs(self) -> None:
        """Raises `cpu.NotRecordableError` for a model that computes anything in torch."""
        self._capture(cpu.capture, CPU_BUCKETS, max_trimmed_tokens=0)

    def _capture(self, capture: Capture, buckets: Sequence[int], max_trimmed_tokens: int) -> None:
        sequences, step_tokens = self.capacity.sequences, self.capacity.step_tokens
        layouts = [
            BatchLayout.for_any_step(num_tokens, sequences, self._group, self._kv_heads, self._sms)
            for num_tokens in sorted({min(bucket, step_tokens) for bucket in buckets})
        ]
        if self._second:
            sizes = [each.num_tokens for each in layouts]
            self._second.prepare_graphs(sizes, sequences, self._max_page_ids)
        how = capture, layouts, self._max_page_ids, self.device, max_trimmed_tokens
        try:
            graphs = StepGraphs(self._forward, *how)
            if self.adapters:
                room = most_tiles(layouts[-1].num_tokens, self.adapters.count)
                self._graph_tiles = upload(pack_tiles([], [], room), np.int32, self.device)
                self._adapted_graphs = StepGraphs(self._forward_adapted, *how)
            self._graphs = graphs
        finally:
            if self._second:
                self._second.clear_null_page()

    def _new_pool(self, index: int) -> Tensor:
        group, capacity = self.config.cache_groups[index], self.capacity
        pages = group.pool_pages(capacity.pages, self.page_size, capacity.step_tokens)
        kv_heads = width(self.model.shard.kv_heads(self.config.of_group(index)))
        dtype = torch.float8_e4m3fn if self.fingerprint.kv_dtype == "fp8" else self.model.dtype
        shape = group.pool_shape(pages, self.page_size, kv_heads)
        if group.is_recurrent:
            return torch.empty(shape, dtype=torch.float32, device=self.device)
        return self.model.kernels.new_pool(shape, dtype, self.device)

    def _tiles_for(self, num_tokens: int) -> Tensor:
        assert self.adapters is not None
        return self._graph_tiles[: most_tiles(num_tokens, self.adapters.count)]

    def _pack_tiles(
        self, spans: Sequence[Span], slots: Sequence[int], graph: BatchLayout | None
    ) -> Tensor:
        lengths = [len(span.tokens) for span in spans]
        if not graph:
            return upload(pack_tiles(lengths, slots), np.int32, self.device)
        tiles = self._tiles_for(graph.num_tokens)
        staged = stage(pack_tiles(lengths, slots, len(tiles)), self.device)
        return tiles.copy_(staged, non_blocking=True)

    def _forward_adapted(self, batch: RaggedBatch) -> Tensor:
        return self._forward(batch, tiles=self._tiles_for(len(batch.tokens)))

    def _forward(
        self,
        batch: RaggedBatch,
        embeddings: Embeddings | None = None,
        second: RaggedBatch | None = None,
        tiles: Tensor | None = None,
    ) -> Tensor:
        step = ForwardBatch(batch, self.pool, embeddings, not self._kv_only)
        if self._second:
            second = second or self._second.graph_batch(batch)
            step = step._replace(second_group=(second, self._second.pool))
        if tiles is None or not self.adapters:
            return self.model.forward(step)
        self.adapters.tiles = tiles
        try:
            return self.model.forward(step)
        finally:
            self.adapters.tiles = None

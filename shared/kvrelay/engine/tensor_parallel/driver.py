"""Rank 0's side: it starts the other ranks, and drives them through its runner.

If any rank's process ends, so does the whole worker.
"""

import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from kvrelay.config.worker import WorkerSpec
from kvrelay.engine.graphs import Capture
from kvrelay.engine.images import Embeddings
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.tensor_parallel.commands import (
    CaptureGraphs,
    Command,
    Join,
    MakePool,
    ReadPages,
    Run,
    RunMtp,
    SpanShapes,
    WriteAdapter,
    WritePages,
)
from kvrelay.engine.tensor_parallel.group import join_group, on_every_rank, receive, send
from kvrelay.errors import RankLostError
from kvrelay.models.base import Model
from kvrelay.models.vision import VisionTower
from kvrelay.protocol.messages import Capacity, Fingerprint
from kvrelay.weights.lora import AdapterSlots
from kvrelay.weights.shard import Shard, width
from kvrelay_kernels.batch import Span

logger = logging.getLogger(__name__)


class TpWorkers:
    def __init__(self, spec: WorkerSpec, device: torch.device) -> None:
        size = spec.options.tensor_parallel_size
        self._processes = [_start(rank) for rank in range(1, size)]
        with tempfile.TemporaryDirectory(prefix="kvrelay-") as folder:
            rendezvous = str(Path(folder, "ranks"))
            for rank, process in enumerate(self._processes, 1):
                _write(process, _line(Join(spec, rank, rendezvous, os.getpid())))
            self.shard = join_group(0, size, rendezvous, device)

    def tell(self, command: Command) -> None:
        line = _line(command)
        for process in self._processes:
            _write(process, line)


def _start(rank: int) -> subprocess.Popen[bytes]:
    """Starts a rank from a thread that never ends, since a rank dies with that thread."""
    started: Future[subprocess.Popen[bytes]] = Future()

    def watch() -> None:
        command = sys.executable, "-P", "-m", "kvrelay.worker.tp_worker", f"rank-{rank}"
        try:
            # In a session of its own, so that Ctrl-C leaves it to serve while rank 0 drains.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(process)
        logger.error("error: rank %d ended with status %d", rank, process.wait())
        os._exit(1)  # the step loop may be inside a collective that will never return

    threading.Thread(target=watch, name=f"rank-{rank}", daemon=True).start()
    return started.result()


def _line(command: Command) -> bytes:
    return msgspec.json.encode(command) + b"\n"


def _write(process: subprocess.Popen[bytes], line: bytes) -> None:
    assert process.stdin is not None
    try:
        process.stdin.write(line)
        process.stdin.flush()
    except BrokenPipeError as error:
        raise RankLostError("another rank has ended") from error


def _shapes(spans: Sequence[Span]) -> SpanShapes:
    return [(len(span.tokens), span.start, list(span.pages)) for span in spans]


HEADS = -2  # the dimension of pages that the ranks divide


class TpRunner(ModelRunner):
    def __init__(
        self,
        tp_workers: TpWorkers,
        model: Model,
        fingerprint: Fingerprint,
        capacity: Capacity,
        *,
        kv_only: bool,
        tower: VisionTower | None,
        adapters: AdapterSlots | None = None,
    ) -> None:
        tp_workers.tell(MakePool(fingerprint, capacity))
        super().__init__(
            model, fingerprint, capacity, kv_only=kv_only, tower=tower, adapters=adapters
        )
        self._tp_workers = tp_workers

    def run(
        self,
        spans: Sequence[Span],
        sampled: Tensor | None = None,
        embeddings: Embeddings | None = None,
        tables: Sequence[Sequence[int]] = (),
        adapter_slots: Sequence[int] = (),
    ) -> Tensor:
        listed = list(map(list, tables)), list(adapter_slots)
        self._tp_workers.tell(Run(_shapes(spans), embeddings is not None, *listed))
        return super().run(spans, sampled, embeddings, tables, adapter_slots)

    def run_mtp(
        self,
        spans: Sequence[Span],
        previous: Tensor,
        sampled: Tensor | None = None,
        *,
        needs_output: bool = True,
    ) -> Tensor:
        self._tp_workers.tell(RunMtp(_shapes(spans), needs_output))
        return super().run_mtp(spans, previous, sampled, needs_output=needs_output)

    def capture_graphs(self, capture: Capture) -> None:
        self._tp_workers.tell(CaptureGraphs())
        super().capture_graphs(on_every_rank(capture, self.device))

    def read_pages(self, pages: Sequence[int], group: int = 0) -> Tensor:
        self._tp_workers.tell(ReadPages(list(pages), group))
        whole = self.pools[group].new_empty(len(pages), *self.page_shapes[group])
        own, *others = self._parts(whole, group)
        own.copy_(super().read_pages(pages, group))
        for rank, part in enumerate(others, 1):
            if not Shard(rank, self.model.shard.size).holds_a_copy(self.config.of_group(group)):
                part.copy_(receive(part.new_empty(part.shape), rank))
        return whole

    def write_pages(self, pages: Sequence[int], data: Tensor, group: int = 0) -> None:
        self._tp_workers.tell(WritePages(list(pages), group))
        own, *others = self._parts(data, group)
        for rank, part in enumerate(others, 1):
            send(part, rank)
        super().write_pages(pages, own.contiguous(), group)

    def write_adapter(self, slot: int, ranks: dict[str, int], weights: Tensor) -> None:
        self._tp_workers.tell(WriteAdapter(slot, ranks, len(weights)))
        weights = weights.to(self.device, non_blocking=True)
        for rank in range(1, self.model.shard.size):
            send(weights, rank)
        super().write_adapter(slot, ranks, weights)

    def _parts(self, pages: Tensor, group: int) -> list[Tensor]:
        size, config = self.model.shard.size, self.config.of_group(group)
        ranks = (Shard(rank, size).kv_heads(config) for rank in range(size))
        return [pages.narrow(HEADS, heads.start, width(heads)) for heads in ranks]

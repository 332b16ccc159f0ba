"""The engine that both roles run. A role adds a policy: what to admit, and what a step yields.

It is driven from outside, by `handle` and `step`, and has no thread, socket or clock of its own.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, Generic

from torch import Tensor

from kvrelay.device import Event
from kvrelay.engine.adapters import AdapterCache
from kvrelay.engine.host_memory import HostMemory
from kvrelay.engine.kv_receiver import KvReceiver
from kvrelay.engine.kv_sender import NO_PAGES, KvSender, OutgoingFetch
from kvrelay.engine.runner import ModelRunner, spans_of
from kvrelay.engine.scheduler import Chunk, S, Scheduler
from kvrelay.engine.sequence import Sequence
from kvrelay.kvcache.offload import OffloadingCache
from kvrelay.protocol.messages import (
    Ack,
    AdapterLoaded,
    Busy,
    CacheChanges,
    Computing,
    DropAdapter,
    EndFetch,
    Fetch,
    FetchFailed,
    Flush,
    Hello,
    LoadAdapter,
    Message,
    Pages,
    Peer,
    PeerGone,
    Status,
    TileRows,
)
from kvrelay.transfer.link import Link

logger = logging.getLogger(__name__)


class Engine(ABC, Generic[S]):
    def __init__(self, runner: ModelRunner, link: Link, transfer_timeout: float) -> None:
        self.runner = runner
        self.link = link
        self.wake: Callable[[], None] = lambda: None  # asks for a step, from any thread
        # Calls back once the device has done what is queued. A worker waits on another thread.
        self.when_written: Callable[[Callable[[], None]], None] = self._wait_and_call
        self.pause = 0.0  # for how many seconds the last plan was put off
        self._host_memory = HostMemory(runner)
        capacity = runner.capacity
        self.cache = OffloadingCache(capacity.pages, capacity.host_pages, self._host_memory)
        host = HostMemory(runner, 1) if runner.pools[1:] else None
        self.sparse = runner.new_sparse_cache(host, host.num_slots if host else 0)
        self.adapters = AdapterCache(runner, lambda: self.wake())
        self._asked_loads: dict[tuple[Peer, int], Future[Any]] = {}
        self.scheduler: Scheduler[S] = Scheduler(
            self.cache,
            step_tokens=capacity.step_tokens,
            max_running=capacity.sequences,
            may_admit=self._may_admit,
            on_admit=self._admit,
            on_preempt=lambda sequence: self.receiver.cancel(sequence),
            step_tiles=runner.images.step_tiles if runner.images else 1,
            sparse=self.sparse,
        )
        self.receiver: KvReceiver[S] = KvReceiver(runner, self.scheduler, link, transfer_timeout)
        self.sender = KvSender(
            runner,
            self.cache,
            link,
            transfer_timeout,
            self._on_fetch_end,
            self._read_offloaded,
            self.sparse,
        )
        self._gateways: set[Peer] = set()

    @property
    def is_idle(self) -> bool:
        return not self.scheduler and not self.sender

    def status(self) -> Status:
        runner = self.runner
        return Status(
            "ready",
            len(self.scheduler),
            self.cache.counts(),
            runner.fingerprint,
            runner.capacity,
            adapters=self.adapters.on_device,
        )

    def handle(self, peer: Peer, message: Message | PeerGone, data: Tensor | None = None) -> None:
        match message:
            case Hello():
                self._gateways.add(peer)
                self.link.send(peer, CacheChanges(self.cache.cached_names(), []))
            case Flush():
                self.cache.flush()
                if self.sparse:
                    self.sparse.flush()
                if self.runner.images:
                    self.runner.images.flush()
                self._report_cache_changes()
                self.link.send(peer, message)
            case LoadAdapter():
                self._asked_loads[peer, message.id] = self.adapters.read(message.adapter)
            case DropAdapter():
                self.adapters.drop(message.adapter)
            case Fetch():
                if reason := self._serve_fetch(peer, message):
                    self.link.send(peer, FetchFailed(message.id, reason))
            case Ack():
                self.sender.on_landed(peer, message)
            case EndFetch():
                self.sender.end(peer, message.id)
            case Pages():
                self.receiver.on_pages(peer, message, data)
            case TileRows() if self.runner.images:
                self.runner.images.receive(message)
            case Computing():
                self.receiver.on_computing(peer, message)
            case Busy():
                self.sender.on_busy(peer)
                self.receiver.on_busy(peer)
            case FetchFailed():
                self.receiver.on_failed(peer, message)
            case PeerGone():
                self._gateways.discard(peer)
                self.sender.end_all(peer)
                self.receiver.fail_all(peer)
            case _:
                logger.warning(
                    "dropped a %s, which this role does not take", type(message).__name__
                )

    def step(self, now: float, clock: Callable[[], float] | None = None) -> bool:
        """Returns whether to step again at once; if not, only a message or time can bring work.

        With `clock`, the step's own length is not held against receivers of the pages that it made.
        """
        # Deadlines can end sequences, so they come before the plan.
        self.receiver.expire(now)
        self.sender.expire(now)
        self._prepare()
        self._settle_adapters()
        planned = self.scheduler.plan()
        self.pause = self._hold(planned, now) if planned else 0
        planned = [] if self.pause else planned
        available = self.cache.num_available
        chunks = self._without_bad_pixels(planned)
        self.sender.pump(now)  # pages that were cached already go out ahead of the step
        ran = self._run(chunks)
        self.sender.pump(clock() if clock else now)
        self._report_cache_changes()
        return ran or bool(planned) or self.cache.num_available > available

    @abstractmethod
    def _on_admit(self, sequence: S) -> None:
        """Starts whatever fetch the sequence needs."""

    @abstractmethod
    def _run(self, chunks: list[Chunk[S]]) -> bool:
        """Launches the chunks, if any, and ends what is finished. Returns whether it did either."""

    def _fail(self, sequence: S, fault: str) -> None:
        """Ends a sequence that cannot run. A role also tells whoever sent it."""
        self._remove(sequence)

    def _prepare(self) -> None:
        """A role may do its own work before each plan."""

    def _hold(self, chunks: list[Chunk[S]], now: float) -> float:
        """Returns for how many seconds a planned step should be put off."""
        return 0

    def _compute(self, peer: Peer, fetch: Fetch) -> str | None:
        """Takes on a fetch of pages that are not all cached, or says why not."""
        return NO_PAGES

    def _on_fetch_end(self, export: OutgoingFetch) -> None:
        """This is called however a fetch from this worker ends."""

    def _launch(self, chunks: list[Chunk[S]], sampled: Tensor | None = None) -> Tensor:
        embeddings = self.runner.images.for_step(chunks) if self.runner.images else None
        spans = spans_of(chunks)
        slots = self.adapters.slots([chunk.sequence for chunk in chunks])
        hidden = self.runner.run(spans, sampled, embeddings, self.scheduler.reserve(chunks), slots)
        if states := self.runner.hidden_states:
            self.runner.run_mtp(spans, states.shift(chunks, hidden), sampled, needs_output=False)
        for sequence, _, end in chunks:
            self.scheduler.advance(sequence, end)
        return hidden

    def _may_admit(self, sequence: S) -> bool:
        adapter = sequence.adapter
        return not adapter or self.adapters.may_admit(adapter, self.scheduler.running)

    def _admit(self, sequence: S) -> None:
        if sequence.adapter:
            self.adapters.admit(sequence.adapter, self.scheduler.running)
        self._on_admit(sequence)

    def _settle_adapters(self) -> None:
        """Answers for the reads that have ended, and fails the sequences whose adapter did."""
        for peer, id in [key for key, read in self._asked_loads.items() if read.done()]:
            error = self._asked_loads.pop((peer, id)).exception()
            self.link.send(peer, AdapterLoaded(id, str(error) if error else None))
        for sequence in list(self.scheduler.waiting):
            if sequence.adapter and (fault := self.adapters.find_fault(sequence.adapter)):
                self._fail(sequence, fault)
        self.adapters.trim(each.adapter for each in self.scheduler.waiting)

    def _send_image_rows(self, peer: Peer, sequence: S) -> None:
        """They go ahead of any pages that are sent later, so the peer has them for its tail."""
        if self.runner.images and (pending := list(self.runner.images.start_downloads(sequence))):

            def send() -> None:
                for rows in pending:
                    self.link.send(peer, rows.message())

            self.when_written(send)

    def _wait_and_call(self, then: Callable[[], None]) -> None:
        Event(self.runner.device).wait()
        then()

    def _remove(self, sequence: S) -> None:
        self.receiver.cancel(sequence)
        self.scheduler.remove(sequence)

    def _find_fault(self, tokens: Collection[int], length: int) -> str | None:
        """Says why a peer's sequence cannot run. Unchecked, it would take the worker down."""
        if not 0 < length <= self.runner.max_length:
            return f"a sequence of {length} tokens is not within 1 to {self.runner.max_length}"
        if max(tokens, default=0) >= self.runner.config.vocab_size:
            return f"token {max(tokens)} is outside the vocabulary"
        return None

    def _find_image_fault(self, sequence: Sequence) -> str | None:
        if self.runner.images:
            return self.runner.images.find_misplaced(sequence)
        return "this model takes no images" if sequence.images else None

    def _without_bad_pixels(self, chunks: list[Chunk[S]]) -> list[Chunk[S]]:
        if not self.runner.images:
            return chunks
        sound = []
        for chunk in chunks:
            if fault := self.runner.images.find_bad_pixels(chunk):
                self._fail(chunk.sequence, fault)
            else:
                sound.append(chunk)
        return sound

    def _serve_fetch(self, peer: Peer, fetch: Fetch) -> str | None:
        if differences := self.runner.fingerprint.differences(fetch.fingerprint):
            return f"it runs another model: {differences}"
        if fetch.first_page >= len(fetch.names):
            return "no page was asked for"
        held = self.scheduler.manager.match(fetch.names)
        if fetch.compute and held < len(fetch.names):
            return self._compute(peer, fetch)
        if self.sparse:  # Pages are of use only as far as there is a tail to go with them.
            end = self.sparse.match(fetch.names, self.cache.reach(fetch.names))
            if end <= fetch.first_page:
                return NO_PAGES
            self.sender.open(self.sender.accept(peer, fetch, end))
            return None
        if held <= fetch.first_page and not self.cache.slots(fetch.names[fetch.first_page :]):
            return NO_PAGES
        self.sender.open(self.sender.accept(peer, fetch))
        return None

    def _read_offloaded(self, names: list[bytes]) -> Tensor | None:
        slots = self.cache.slots(names)
        return self._host_memory.read(slots) if slots else None

    def _report_cache_changes(self) -> None:
        if changes := self.cache.take_changes():
            for gateway in self._gateways:
                self.link.send(gateway, changes)

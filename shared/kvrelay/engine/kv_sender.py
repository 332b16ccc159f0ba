"""The sender's side of a fetch, by which any worker can get pages from any other by their hashes.

1. The receiver reserves the pages that it lacks, and sends `Fetch`.
2. The sender sends `Pages` as soon as they are in its cache: at once, or chunk by chunk as a
   prefill worker computes them. Meanwhile `Computing` tells the receiver to keep waiting.
3. The receiver writes each frame itself and answers `Ack`, which lets the sender send more.
4. The receiver ends with `EndFetch`, whether it is done, cancelled, preempted or out of patience.

If the model has a second cache group, its tail comes last: the window at the end, or a snapshot.
The receiver can use none of the pages until that has come.

A frame for a fetch that has ended has nowhere to land. A failed fetch is only a cache miss: the
receiver asks its next source for whatever has not arrived, and in the end computes it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.sequence import Sequence
from kvrelay.kvcache.radix import Lease, RadixCache
from kvrelay.kvcache.sparse import PinnedTail, SparseCache
from kvrelay.protocol.messages import Ack, Computing, Fetch, FetchFailed, Pages, Peer
from kvrelay.transfer.flow_control import frame_bytes, window_bytes
from kvrelay.transfer.link import Link

KEEP_ALIVES_PER_TIMEOUT = 4
NO_PAGES = "it no longer has the pages"


@dataclass(eq=False)
class OutgoingFetch:
    peer: Peer
    fetch: Fetch
    sent: int  # every page before this one has been sent
    landed: int
    sequence: Sequence | None = None  # that computes the missing pages, if any does
    lease: Lease | None = None  # pins pages from `open` until the last is sent
    deadline: float | None = None  # for the next `Ack`, while any is owed
    has_run_out: bool = False  # the next page is not here, and nobody is computing it
    names: list[bytes] = field(default_factory=list)  # of the fetch's, as many as will be sent
    tail: PinnedTail | None = None


class KvSender:
    def __init__(
        self,
        runner: ModelRunner,
        cache: RadixCache,
        link: Link,
        timeout: float,
        on_end: Callable[[OutgoingFetch], None],
        read_spilled: Callable[[list[bytes]], Tensor | None] = lambda _: None,
        sparse: SparseCache | None = None,
    ) -> None:
        """`read_spilled` gives as many of the leading names as host memory has."""
        self._runner, self._cache, self._link = runner, cache, link
        self._timeout, self._sparse = timeout, sparse
        self._on_end, self._read_offloaded = on_end, read_spilled
        self._frame_pages = max(1, frame_bytes(runner.device.type) // runner.page_bytes)
        step_pages = runner.capacity.step_tokens // runner.page_size
        self._window_pages = window_bytes(runner.page_bytes, step_pages) // runner.page_bytes
        self._snapshot_pages = runner.snapshot_bytes // runner.page_bytes
        self._fetches: dict[tuple[Peer, int], OutgoingFetch] = {}
        self._next_keep_alive = 0.0

    def __len__(self) -> int:
        return len(self._fetches)

    def accept(self, peer: Peer, fetch: Fetch, end: int | None = None) -> OutgoingFetch:
        """Keeps the receiver waiting, but pins nothing until `open`. Pages stop at `end`."""
        self.end(peer, fetch.id)
        export = OutgoingFetch(peer, fetch, sent=fetch.first_page, landed=fetch.first_page)
        export.names = fetch.names[:end]
        self._fetches[peer, fetch.id] = export
        return export

    def open(self, export: OutgoingFetch) -> None:
        export.lease = self._cache.acquire(export.names)

    def on_landed(self, peer: Peer, message: Ack) -> None:
        export = self._fetches.get((peer, message.id))
        if export and export.landed < message.end_page <= export.sent:
            export.landed, export.deadline = message.end_page, None

    def on_busy(self, peer: Peer) -> None:
        for export in self._fetches.values():
            if export.peer == peer:
                export.deadline = None

    def end(self, peer: Peer, fetch_id: int) -> None:
        if export := self._fetches.pop((peer, fetch_id), None):
            self._unpin(export)
            self._on_end(export)

    def end_all(self, peer: Peer) -> None:
        for export in [each for each in self._fetches.values() if each.peer == peer]:
            self.end(peer, export.fetch.id)

    def expire(self, now: float) -> None:
        """Gives up on receivers that are silent, and on pages that are gone."""
        for export in list(self._fetches.values()):
            if export.deadline is not None and now > export.deadline:
                self._fail(export, "it fell silent")
            elif export.has_run_out and export.landed == export.sent:  # or it would pass frames
                self._fail(export, NO_PAGES)

    def pump(self, now: float) -> None:
        """Pins and sends what has been published. It ends no fetch, and so no sequence."""
        in_flight: Counter[Peer] = Counter()
        for export in self._fetches.values():
            in_flight[export.peer] += self._in_flight(export)
        for export in self._fetches.values():
            before = self._in_flight(export)
            self._send(export, self._window_pages - in_flight[export.peer])
            in_flight[export.peer] += self._in_flight(export) - before
            if export.deadline is None and export.sent > export.landed:
                export.deadline = now + self._timeout
        if now >= self._next_keep_alive:
            self._next_keep_alive = now + self._timeout / KEEP_ALIVES_PER_TIMEOUT
            for peer in in_flight:
                self._link.send(peer, Computing([id for to, id in self._fetches if to == peer]))

    def _in_flight(self, export: OutgoingFetch) -> int:
        """Counts pages. A snapshot is acknowledged as one, and weighs as much as many."""
        has_snapshot = export.sent > max(export.landed, len(export.names))
        return export.sent - export.landed + has_snapshot * self._snapshot_pages

    def _send(self, export: OutgoingFetch, allowance: int) -> None:
        if export.lease is None:
            return
        names, first = export.names, export.sent
        self._cache.follow(export.lease, names)
        self._pin_tail(export)
        cached = (export.sequence.cached_pages or 0) if export.sequence else len(names)
        while export.sent < (limit := min(first + allowance, len(names))):
            span = slice(export.sent, min(export.sent + self._frame_pages, limit))
            if pages := export.lease.pages[span]:
                data = self._runner.read_pages(pages)
            elif export.sequence:
                break
            elif (spilled := self._read_offloaded(names[span])) is not None:
                data = spilled
            else:
                export.has_run_out = True
                break
            header = Pages(export.fetch.id, export.sent, len(data), cached)
            self._link.send_pages(export.peer, header, data)
            export.sent += len(data)
        is_sent = export.sent >= len(names) and self._send_tail(export, first + allowance)
        if is_sent or export.has_run_out:
            export.has_run_out |= len(names) < len(export.fetch.names)
            self._unpin(export)

    def _pin_tail(self, export: OutgoingFetch) -> None:
        """It waits while the tail is being computed, or while there is no room to pin it."""
        sparse, names = self._sparse, export.names
        if not sparse or export.tail:
            return
        if sparse.match(names, len(names)) < len(names):
            export.has_run_out = not (export.sequence and export.sequence.lease)
        else:
            export.tail = sparse.pin_tail(names)

    def _send_tail(self, export: OutgoingFetch, limit: int) -> bool:
        """Returns whether no more of it is left."""
        if not (tail := export.tail):
            return not self._sparse
        end = len(export.names)
        # The receiver has the part of a window that comes before the pages that it asked for.
        start = max(end - len(tail.pages), export.fetch.first_page)
        while (first := start + export.sent - end) < end and export.sent < limit:
            pages = tail.pages[first - end :][: min(self._frame_pages, limit - export.sent)]
            header = Pages(export.fetch.id, first, len(pages), 0, group=1)
            self._link.send_pages(export.peer, header, self._runner.read_pages(pages, 1))
            export.sent += len(pages)
        return first == end

    def _fail(self, export: OutgoingFetch, reason: str) -> None:
        self._link.send(export.peer, FetchFailed(export.fetch.id, reason))
        self.end(export.peer, export.fetch.id)

    def _unpin(self, export: OutgoingFetch) -> None:
        if export.lease:
            self._cache.release(export.lease)
            export.lease = None
        if export.tail:
            export.tail.unpin()
            export.tail = None

"""The holder's side of a fetch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvrelay.engine.sequence import Sequence
from kvrelay.protocol.messages import Computing, Fetch, FetchFailed, Landed, Pages, Peer
from kvrelay.radix.cache import Lease, RadixCache

if TYPE_CHECKING:  # the launcher's memory plan needs the sizes below, and imports no torch
    from torch import Tensor

    from kvrelay.engine.runner import ModelRunner
    from kvrelay.transfer.link import Link

FRAME_BYTES = 4 * 2**20
# Each frame costs both step loops a launch, and on a shared GPU a wait for its turn on the card.
GPU_FRAME_BYTES = 64 * 2**20
KEEP_ALIVES_PER_TIMEOUT = 4
NO_PAGES = "it no longer has the pages"


def frame_bytes(device_type: str) -> int:
    return GPU_FRAME_BYTES if device_type == "cuda" else FRAME_BYTES


def window_bytes(page_bytes: int, step_pages: int) -> int:
    """How much may be on its way to one peer: two steps' pages, so that sending keeps up.

    This bounds the buffers on both devices and in the sockets, however slow the peer is.
    """
    return max(2 * step_pages * page_bytes, 2 * page_bytes, 2 * FRAME_BYTES)


def outbox_bytes(page_bytes: int, step_pages: int) -> int:
    """Room for one peer's window, and for the headers and gaps between its frames."""
    return window_bytes(page_bytes, step_pages) * 9 // 8


@dataclass(eq=False)
class Export:
    peer: Peer
    fetch: Fetch
    sent: int  # every page before this one has been sent
    landed: int
    sequence: Sequence | None = None  # that computes the missing pages, if any does
    lease: Lease | None = None  # pins pages from `open` until the last is sent
    deadline: float | None = None  # for the next `Landed`, while any is owed
    has_run_out: bool = False  # the next page is not here, and nobody is computing it


class Exporter:
    def __init__(
        self,
        runner: ModelRunner,
        cache: RadixCache,
        link: Link,
        timeout: float,
        on_end: Callable[[Export], None],
        read_spilled: Callable[[list[bytes]], Tensor | None] = lambda _: None,
    ) -> None:
        """`read_spilled` gives as many of the leading names as host memory has."""
        self._runner, self._cache, self._link = runner, cache, link
        self._timeout = timeout
        self._on_end, self._read_spilled = on_end, read_spilled
        self._frame_pages = max(1, frame_bytes(runner.device.type) // runner.page_bytes)
        step_pages = runner.capacity.step_tokens // runner.page_size
        self._window_pages = window_bytes(runner.page_bytes, step_pages) // runner.page_bytes
        self._exports: dict[tuple[Peer, int], Export] = {}
        self._next_keep_alive = 0.0

    def __len__(self) -> int:
        return len(self._exports)

    def accept(self, peer: Peer, fetch: Fetch) -> Export:
        """Keeps the receiver waiting, but pins nothing until `open`."""
        self.end(peer, fetch.id)
        export = Export(peer, fetch, sent=fetch.first_page, landed=fetch.first_page)
        self._exports[peer, fetch.id] = export
        return export

    def open(self, export: Export) -> None:
        export.lease = self._cache.acquire(export.fetch.names)

    def on_landed(self, peer: Peer, message: Landed) -> None:
        export = self._exports.get((peer, message.id))
        if export and export.landed < message.end_page <= export.sent:
            export.landed, export.deadline = message.end_page, None

    def on_busy(self, peer: Peer) -> None:
        for export in self._exports.values():
            if export.peer == peer:
                export.deadline = None

    def end(self, peer: Peer, fetch_id: int) -> None:
        if export := self._exports.pop((peer, fetch_id), None):
            self._unpin(export)
            self._on_end(export)

    def end_all(self, peer: Peer) -> None:
        for export in [each for each in self._exports.values() if each.peer == peer]:
            self.end(peer, export.fetch.id)

    def expire(self, now: float) -> None:
        """Gives up on receivers that are silent, and on pages that are gone."""
        for export in list(self._exports.values()):
            if export.deadline is not None and now > export.deadline:
                self._fail(export, "it fell silent")
            elif export.has_run_out and export.landed == export.sent:  # or it would pass frames
                self._fail(export, NO_PAGES)

    def pump(self, now: float) -> None:
        """Pins and sends what has been published. It ends no fetch, and so no sequence."""
        in_flight: Counter[Peer] = Counter()
        for export in self._exports.values():
            in_flight[export.peer] += export.sent - export.landed
        for export in self._exports.values():
            in_flight[export.peer] += self._send(
                export, self._window_pages - in_flight[export.peer]
            )
            if export.deadline is None and export.sent > export.landed:
                export.deadline = now + self._timeout
        if now >= self._next_keep_alive:
            self._next_keep_alive = now + self._timeout / KEEP_ALIVES_PER_TIMEOUT
            for peer in in_flight:
                self._link.send(peer, Computing([id for to, id in self._exports if to == peer]))

    def _send(self, export: Export, allowance: int) -> int:
        """Returns how many pages it sent."""
        if export.lease is None:
            return 0
        names, first = export.fetch.names, export.sent
        self._cache.follow(export.lease, names)
        cached = (export.sequence.cached_pages or 0) if export.sequence else len(names)
        while export.sent < (limit := min(first + allowance, len(names))):
            span = slice(export.sent, min(export.sent + self._frame_pages, limit))
            if pages := export.lease.pages[span]:
                data = self._runner.read_pages(pages)
            elif export.sequence:
                break
            elif (spilled := self._read_spilled(names[span])) is not None:
                data = spilled
            else:
                export.has_run_out = True
                break
            header = Pages(export.fetch.id, export.sent, len(data), cached)
            self._link.send_pages(export.peer, header, data)
            export.sent += len(data)
        if export.sent == len(names) or export.has_run_out:
            self._unpin(export)
        return export.sent - first

    def _fail(self, export: Export, reason: str) -> None:
        self._link.send(export.peer, FetchFailed(export.fetch.id, reason))
        self.end(export.peer, export.fetch.id)

    def _unpin(self, export: Export) -> None:
        if export.lease:
            self._cache.release(export.lease)
            export.lease = None

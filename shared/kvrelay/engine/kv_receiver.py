"""The receiver's side of a fetch. `kv_sender` describes the exchange."""

import itertools
import logging
from collections.abc import Sequence as Listed
from dataclasses import dataclass, field
from typing import Generic

from torch import Tensor

from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.scheduler import S, Scheduler
from kvrelay.engine.sequence import Sequence, Source
from kvrelay.protocol.messages import (
    Ack,
    Computing,
    EndFetch,
    Fetch,
    FetchFailed,
    HitSource,
    Pages,
    Peer,
    Prompt,
)
from kvrelay.transfer.link import Link

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _IncomingFetch(Generic[S]):
    id: int
    source: Source
    sequence: S
    end_page: int
    deadline: float | None = None  # None: just heard from
    end_written: int = 0  # of the first group's pages
    tail_written: int = 0  # how many pages of the tail that follows them
    uncounted: list[Pages] = field(default_factory=list)

    @property
    def peer(self) -> Peer:
        return self.source.peer


class KvReceiver(Generic[S]):
    def __init__(
        self, runner: ModelRunner, scheduler: Scheduler[S], link: Link, timeout: float
    ) -> None:
        self._runner, self._scheduler, self._link = runner, scheduler, link
        self._timeout = timeout
        self._ids = itertools.count()
        self._fetches: dict[tuple[Peer, int], _IncomingFetch[S]] = {}

    @property
    def awaits_computing(self) -> bool:
        return any(fetch.source.computes for fetch in self._fetches.values())

    @property
    def num_computing(self) -> int:
        """Counts the prompts that prefill workers have in hand for this worker."""
        return sum(fetch.source.computes for fetch in self._fetches.values())

    def fetch_next(self, sequence: S) -> None:
        """Asks the first of an admitted sequence's sources that can still add a page, if any."""
        first_page = sequence.num_computed // sequence.page_size
        reusable = sequence.reusable_names
        is_short = sequence.gap <= self._runner.capacity.local_prefill_tokens
        for source in sequence.sources:
            names = reusable[: source.end_page]
            if first_page >= len(names) or (source.computes and is_short):
                continue
            prompt = None
            if source.computes:
                names = names[: self._first_stop(sequence, first_page)]
                tokens = sequence.tokens[: len(names) * sequence.page_size].tolist()
                images = sequence.images_to_compute(first_page * sequence.page_size, len(tokens))
                prompt = Prompt(
                    sequence.root,
                    tokens,
                    source.holder,
                    sequence.request_id,
                    images,
                    sequence.tenant,
                    branches=tuple(sequence.branches),
                    adapter=sequence.adapter,
                )
            id = next(self._ids)
            self._fetches[source.peer, id] = _IncomingFetch(
                id, source, sequence, len(names), end_written=first_page
            )
            sequence.is_fetching, sequence.fetch_end = True, len(names)
            fetch = Fetch(id, self._runner.fingerprint, names, first_page, prompt)
            self._link.send(source.peer, fetch)
            return

    def _first_stop(self, sequence: S, first_page: int) -> int | None:
        """A fetch brings one snapshot, so it may end early where the next request will want one."""
        if not (sequence.lease and (state := sequence.lease.state)):
            return None
        size, short = sequence.page_size, self._runner.capacity.local_prefill_tokens
        shared = self._scheduler.cache.reach(sequence.reusable_names)
        # Without a snapshot there, these pages would be sent again for every request.
        if (shared - first_page) * size > short:
            return shared
        is_near_end = (x for x in state.kept_ends if len(sequence.tokens) - x * size <= short)
        return min((each for each in is_near_end if each > first_page), default=None)

    def on_pages(self, peer: Peer, message: Pages, data: Tensor | None) -> None:
        """`data` is the frame's bytes, on the device."""
        if not (fetch := self._fetches.get((peer, message.id))):
            return
        sequence, runner = fetch.sequence, self._runner
        if data is None:
            self._fail(fetch, "a frame could not be copied")
            return
        if not (pages := self._destination(fetch, message, len(data))):
            self._fail(fetch, "a frame was not the one expected")
            return
        shaped = data.view(runner.pools[message.group].dtype)
        shaped = shaped.view(-1, *runner.page_shapes[message.group])
        runner.write_pages(pages, shaped, message.group)
        end = message.first_page + message.count
        acknowledged = fetch.end_written + fetch.tail_written + message.count
        if message.group:
            fetch.tail_written += message.count
        else:
            fetch.end_written = end
            fetch.uncounted.append(message)
        if message.group == len(runner.pools) - 1 and end == fetch.end_written:
            self._scheduler.advance(sequence, end * sequence.page_size)
            for frame in fetch.uncounted:
                _count(sequence, fetch.source, frame)
            fetch.tail_written, fetch.uncounted = 0, []
        if sequence.num_computed == fetch.end_page * sequence.page_size:
            self._end(fetch)
            self.fetch_next(sequence)
        else:
            fetch.deadline = None
            self._link.send(peer, Ack(fetch.id, acknowledged))

    def _destination(
        self, fetch: _IncomingFetch[S], frame: Pages, nbytes: int
    ) -> Listed[int] | None:
        """Returns the pages that a frame fills, if it is the one that must come next."""
        sequence, manager, sizes = fetch.sequence, self._scheduler.manager, self._runner.group_bytes
        assert sequence.lease is not None
        first, end = frame.first_page, frame.first_page + frame.count
        if not 0 <= frame.group < len(sizes) or nbytes != frame.count * sizes[frame.group]:
            return None
        if not (frame.group and manager.sparse):
            is_next = first == fetch.end_written and not fetch.tail_written
            return sequence.lease.pages[first:end] if is_next and end <= fetch.end_page else None
        start = manager.sparse.tail_start(fetch.end_written)
        expected = max(start, sequence.num_computed // sequence.page_size) + fetch.tail_written
        if first != expected or end > fetch.end_written:
            return None
        return manager.take_tail(sequence.lease, sequence.names[: fetch.end_written], first, end)

    def on_computing(self, peer: Peer, message: Computing) -> None:
        for id in message.ids:
            if fetch := self._fetches.get((peer, id)):
                fetch.deadline = None

    def on_busy(self, peer: Peer) -> None:
        for fetch in self._fetches.values():
            if fetch.peer == peer:
                fetch.deadline = None

    def on_failed(self, peer: Peer, message: FetchFailed) -> None:
        if fetch := self._fetches.get((peer, message.id)):
            self._fail(fetch, f"the holder says that {message.reason}")

    def fail_all(self, peer: Peer) -> None:
        for fetch in [each for each in self._fetches.values() if each.peer == peer]:
            self._fail(fetch, "the holder is gone")

    def expire(self, now: float) -> None:
        for fetch in list(self._fetches.values()):
            if fetch.deadline is None:
                fetch.deadline = now + self._timeout
            elif now > fetch.deadline:
                self._fail(fetch, f"the holder was silent for {self._timeout:g} s")

    def cancel(self, sequence: S) -> None:
        if sequence.is_fetching:
            self._end(next(each for each in self._fetches.values() if each.sequence is sequence))

    def _fail(self, fetch: _IncomingFetch[S], reason: str) -> None:
        sequence = fetch.sequence
        logger.warning(
            "%s: a fetch failed, so its pages are sought elsewhere or computed: %r",
            sequence.request_id,
            reason,
        )
        sequence.sources.remove(fetch.source)
        self._end(fetch)
        if fetch.tail_written:  # It has let go of its old window, and has no new one.
            self._scheduler.preempt(sequence)
        else:
            self.fetch_next(sequence)

    def _end(self, fetch: _IncomingFetch[S]) -> None:
        del self._fetches[fetch.peer, fetch.id]
        fetch.sequence.is_fetching = False
        self._link.send(fetch.peer, EndFetch(fetch.id))


def _count(sequence: Sequence, source: Source, frame: Pages) -> None:
    sequence.fetched_pages += frame.count
    if source.computes:
        sequence.source = source.peer
    # Once a page has been computed for it, later ones may be its own work coming back.
    if not sequence.preemptions and (before := sequence.cached_pages) == frame.first_page:
        sequence.cached_pages = min(frame.cached_pages, frame.first_page + frame.count)
        kind: HitSource = "prefill" if source.computes else "peer"
        sequence.hit_pages[kind] += max(0, sequence.cached_pages - before)

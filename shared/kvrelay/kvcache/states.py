"""The pool of the recurrent layers. Each of its pages is a whole state, and is called a slot.

A running sequence has a slot of its own. A snapshot is the state at the end of a page, under that
page's hash. One may be as large as the KV of thousands of tokens, so few are taken:

- Kept: where prompts are known or expected to branch, at a prompt's last reusable page, and at the
  latest full page of a reply.
- Guessed: at growing distances from a prompt's end, and at long intervals. They bound what a branch
  that nobody foresaw must recompute, and give way to kept ones beyond a share of the pool.

A state cannot be rolled back, so it is stored only after tokens that are certain. A step that runs
past those leaves it where it was, and the next step runs the accepted tokens again.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile

from kvrelay.kvcache.sparse import PinnedTail, SparseCache

NULL_SLOT = 0  # it holds zeros, which are the state before a first token
NEAREST_GUESS_TOKENS, GUESS_GROWTH = 64, 4
INTERVAL_TOKENS = 8192
GUESSED_SHARE = 1 / 4
SLOTS_TO_ADMIT = 2  # a sequence's own, and the snapshot that it begins from


@dataclass(eq=False, slots=True)
class StateLease:
    own: int
    source: int  # has the state after `position` tokens; it is `own`, or else a pinned snapshot
    position: int
    # These are lengths in pages, like the keys of `unnamed`.
    prompt_end: int
    kept_ends: set[int]
    guessed_ends: set[int]
    stores: list[tuple[int, int]] = field(default_factory=list)  # planned positions and slots
    unnamed: dict[int, int] = field(
        default_factory=dict
    )  # snapshots whose tokens are not all known
    latest: bytes = b""  # the name of its reply's snapshot


def guess_ends(branch: int, end: int, page_size: int) -> set[int]:
    """Chooses among the pages of a prompt that follow those which another is known to share."""
    backs = (-(-NEAREST_GUESS_TOKENS * GUESS_GROWTH**power // page_size) for power in count())
    near = (end - back for back in takewhile((end - branch).__gt__, backs))
    interval = -(-INTERVAL_TOKENS // page_size)
    return {*near, *range(branch - branch % interval + interval, end, interval)}


class StateCache(SparseCache):
    def tail_start(self, end: int) -> int:
        return max(0, end - 1)

    def pin_tail(self, names: Sequence[bytes]) -> PinnedTail | None:
        if names[-1] not in self._page_of and not self.num_available:
            return None
        (slot,) = self._pin_and_keep(names[-1:])
        return PinnedTail([slot], partial(self._unpin, slot, is_kept=True))

    def resume(self, names: Sequence[bytes], end: int, branch: int) -> StateLease:
        """Begins from the snapshot at `end`. The tree has the pages up to `branch`."""
        (source,) = self._pin_and_keep([names[end - 1]]) if end else [NULL_SLOT]
        kept, guessed = {branch, len(names)}, guess_ends(branch, len(names), self.page_size)
        return StateLease(self._take(), source, end * self.page_size, len(names), kept, guessed)

    def plan(self, lease: StateLease, names: Sequence[bytes], start: int, end: int) -> None:
        """Takes slots for the states after some of the tokens from `start` to `end`.

        Those tokens must be certain. A snapshot for which there is no slot is left out.
        """
        size, lease.stores = self.page_size, []
        for pages in range(start // size + 1, end // size + 1):
            is_in_reply = pages == end // size and pages > lease.prompt_end
            is_wanted = is_in_reply or pages in lease.kept_ends or pages in lease.guessed_ends
            is_here = pages <= len(names) and names[pages - 1] in self._page_of
            if is_wanted and not is_here and self.num_available:
                lease.unnamed[pages] = slot = self._take()
                lease.stores.append((pages * size, slot))
        if start < end and not (lease.stores and lease.stores[-1][0] == end):
            lease.stores.append((end, lease.own))

    def plan_arrival(self, lease: StateLease, names: Sequence[bytes], pages: int) -> int:
        """Returns the slot for a snapshot that another worker sends."""
        lease.kept_ends.add(pages)
        self.plan(lease, names, pages * self.page_size - 1, pages * self.page_size)
        return lease.stores[0][1]

    def advance(self, lease: StateLease, names: Sequence[bytes]) -> None:
        """Records that the planned stores have been launched, and shares the snapshots."""
        if lease.stores:
            self._leave_source(lease)
            (*_, (lease.position, lease.source)), lease.stores = lease.stores, []
        for pages in [each for each in lease.unnamed if each <= len(names)]:
            self._publish(lease, lease.unnamed.pop(pages), names[pages - 1], pages)

    def release(self, lease: StateLease, names: Sequence[bytes]) -> None:
        pages, rest = divmod(lease.position, self.page_size)
        if lease.source == lease.own and not rest and pages <= len(names):
            self._name_if_new(lease.own, names[pages - 1])
        self._leave_source(lease)
        for slot in (lease.own, *lease.unnamed.values()):
            self._unpin(slot, is_kept=True)

    def _publish(self, lease: StateLease, slot: int, name: bytes, pages: int) -> None:
        if self._name_if_new(slot, name) and pages > lease.prompt_end:
            if (earlier := self._page_of.get(lease.latest, NULL_SLOT)) in self._unpinned[True]:
                self._drop(earlier)
            lease.latest = b"" if pages in lease.kept_ends else name
        if slot in self._name_of and (pages in lease.kept_ends or pages >= lease.prompt_end):
            self._kept.add(slot)
        if slot != lease.source:
            self._unpin(slot, is_kept=False)

    def _name_if_new(self, slot: int, name: bytes) -> bool:
        if is_new := name not in self._page_of:
            self._name(slot, name)
        return is_new

    def _leave_source(self, lease: StateLease) -> None:
        if lease.source not in (NULL_SLOT, lease.own, *lease.unnamed.values()):
            self._unpin(lease.source, is_kept=False)

    def _evictable(self) -> OrderedDict[int, None]:
        guessed, kept = self._unpinned
        return guessed if not kept or len(guessed) > GUESSED_SHARE * len(self._pins) else kept

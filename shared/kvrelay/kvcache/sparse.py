"""What the pools of a second cache group have in common: they hold only some of a prefix.

A page has the same hash as in the radix tree, and stays cached when it is let go. A sequence can
resume from a prefix only if its *tail* is here, which is a window, or a snapshot of a state. Pages
where prompts end or branch are *kept*: they go last, and then wait in host memory.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol


class SlotStore(Protocol):
    """Copies take effect in the order of the calls."""

    def save(self, pages: Sequence[int], slots: Sequence[int]) -> None: ...

    def load(self, slots: Sequence[int], pages: Sequence[int]) -> None: ...


class PinnedTail(NamedTuple):
    pages: Sequence[int]  # from `tail_start` on
    unpin: Callable[[], None]


class SparseCache(ABC):
    """Page 0 is the null page, which is never given out."""

    def __init__(
        self, num_pages: int, page_size: int, host: SlotStore | None, num_slots: int
    ) -> None:
        self.page_size = page_size
        self._free = list(reversed(range(1, num_pages)))
        self._pins = [0] * num_pages
        self._page_of: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}
        self._kept: set[int] = set()
        # The unpinned pages that are not kept, and those that are, each with the oldest first.
        self._unpinned: tuple[OrderedDict[int, None], ...] = OrderedDict(), OrderedDict()
        self._host, self._free_slots = host, list(range(num_slots))
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()

    def __contains__(self, name: bytes) -> bool:
        return name in self._page_of or name in self._slot_of

    @property
    def num_available(self) -> int:
        return len(self._free) + sum(map(len, self._unpinned))

    @property
    def num_pinned(self) -> int:
        return len(self._pins) - 1 - self.num_available

    @abstractmethod
    def tail_start(self, end: int) -> int:
        """Returns the first page in the tail of a prefix of `end` pages."""

    @abstractmethod
    def pin_tail(self, names: Sequence[bytes]) -> PinnedTail | None:
        """Pins the tail of `names`, which must match, unless there is no room for it yet."""

    def match(self, names: Sequence[bytes], end: int) -> int:
        """Returns the longest prefix, of at most `end` pages, whose tail is here."""
        for index in reversed(range(end)):
            if index < self.tail_start(end):
                break
            if names[index] not in self:
                end = index
        return end

    def flush(self) -> None:
        for unpinned in self._unpinned:
            for page in list(unpinned):
                self._drop(page)
        self._free_slots += self._slot_of.values()
        self._slot_of.clear()

    def _pin_and_keep(self, names: Sequence[bytes]) -> list[int]:
        # These are all secured before any page is taken, since taking one may evict another.
        slots = {name: self._slot_of.pop(name) for name in names if name in self._slot_of}
        pages = {name: self._pin(self._page_of[name]) for name in names if name not in slots}
        for name in slots:
            pages[name] = self._name(self._take(), name)
        if slots and self._host:
            self._host.load(list(slots.values()), [pages[name] for name in slots])
            self._free_slots += slots.values()
        self._kept.update(pages.values())
        return [pages[name] for name in names]

    def _name(self, page: int, name: bytes) -> int:
        self._page_of[name], self._name_of[page] = page, name
        if name in self._slot_of:
            self._free_slots.append(self._slot_of.pop(name))
        return page

    def _pin(self, page: int) -> int:
        self._unpinned[page in self._kept].pop(page, None)
        self._pins[page] += 1
        return page

    def _unpin(self, page: int, *, is_kept: bool) -> None:
        self._pins[page] -= 1
        if page not in self._name_of:
            self._free.append(page)
            return
        if is_kept:
            self._kept.add(page)
        if not self._pins[page]:
            self._unpinned[page in self._kept][page] = None

    def _evictable(self) -> OrderedDict[int, None]:
        """Returns the unpinned pages whose oldest should go next."""
        return self._unpinned[False] or self._unpinned[True]

    def _take(self) -> int:
        if not self._free:
            page = next(iter(self._evictable()))
            if page in self._kept and self._host and (self._free_slots or self._slot_of):
                free = self._free_slots
                slot = free.pop() if free else self._slot_of.popitem(last=False)[1]
                self._host.save([page], [slot])
                self._slot_of[self._name_of[page]] = slot
            self._drop(page)
        return self._pin(self._free.pop())

    def _drop(self, page: int) -> None:
        """Frees a page that is cached and not pinned."""
        del self._unpinned[page in self._kept][page], self._page_of[self._name_of.pop(page)]
        self._kept.discard(page)
        self._free.append(page)

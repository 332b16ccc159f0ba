"""A cache with a second tier: pages that the pool evicts wait in slots of host memory.

A page is in one tier at a time. Leaves leave the pool before their parents, and the oldest slot
is reused first, so the two tiers together still have every parent of each page that they have.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvrelay.kvcache.radix import Lease, RadixCache
from kvrelay.kvcache.sparse import SlotStore


class OffloadingCache(RadixCache):
    def __init__(self, num_pages: int, num_slots: int, store: SlotStore) -> None:
        super().__init__(num_pages)
        self.num_slots = num_slots
        self._store = store
        self._free_slots = list(reversed(range(num_slots)))
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # oldest first

    @property
    def num_spilled(self) -> int:
        return len(self._slot_of)

    def slots(self, names: Sequence[bytes]) -> list[int]:
        """Returns the slots of as many of the leading hashes as have been offloaded."""
        spilled = itertools.takewhile(self._slot_of.__contains__, names)
        return [self._slot_of[name] for name in spilled]

    def reach(self, names: Sequence[bytes]) -> int:
        cached = self.match(names)
        return cached + len(self.slots(names[cached:]))

    @contextmanager
    def sparing(self, names: Sequence[bytes]) -> Iterator[None]:
        spared = {name: self._slot_of.pop(name) for name in names[: len(self.slots(names))]}
        self.num_slots -= len(spared)
        try:
            yield
        finally:
            self.num_slots += len(spared)
            self._slot_of.update(reversed(spared.items()))

    def restore(self, lease: Lease, names: Sequence[bytes]) -> int:
        first = lease.num_published
        if slots := self.slots(names[first:]):
            self._store.load(slots, lease.pages[first : first + len(slots)])
            self.publish(lease, names[: first + len(slots)])
        return len(slots)

    def publish(self, lease: Lease, names: Sequence[bytes]) -> None:
        if self._slot_of:
            for name in names[lease.num_published :]:
                if name in self._slot_of:
                    self._free_slots.append(self._slot_of.pop(name))
        super().publish(lease, names)

    def flush(self) -> None:
        super()._on_evict(list(self._slot_of), [])
        self._free_slots += self._slot_of.values()
        self._slot_of.clear()
        num_slots, self.num_slots = self.num_slots, 0  # so that nothing spills meanwhile
        super().flush()
        self.num_slots = num_slots

    def cached_names(self) -> list[bytes]:
        return [*super().cached_names(), *self._slot_of]

    def _on_evict(self, names: list[bytes], pages: list[int]) -> None:
        kept = min(len(names), self.num_slots)
        lost = names[kept:]
        while len(self._free_slots) < kept:
            name, slot = self._slot_of.popitem(last=False)
            lost.append(name)
            self._free_slots.append(slot)
        super()._on_evict(lost, [])
        if kept:
            slots = sorted(self._free_slots.pop() for _ in range(kept))
            self._slot_of.update(reversed(list(zip(names[:kept], slots, strict=True))))
            self._store.save(pages[:kept], slots)

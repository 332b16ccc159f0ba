"""Booked pages, which come and go a prompt at a time, with no Python step for each page."""

from collections.abc import Sequence
from itertools import compress

from kvrelay.kvcache.hashing import count_held


class Chains(set[bytes]):
    """The names that are in at least one of some chains, each of which starts at a root.

    Chains that share a page share all before it. So a page need not count its chains: it stays
    while a chain ends at it or goes on from it, and only where there are several is that counted.
    """

    def __init__(self) -> None:
        self._spare_uses: dict[bytes, int] = {}

    def add_chain(self, names: Sequence[bytes]) -> Sequence[bytes]:
        """Returns the names that are new."""
        if known := count_held(names, self):
            self._spare_uses[names[known - 1]] = self._spare_uses.get(names[known - 1], 0) + 1
        self.update(new := names[known:])
        return new

    def branches(self, names: Sequence[bytes]) -> list[int]:
        """Returns the lengths after which other chains part from one of the chains, or end."""
        return list(compress(range(1, len(names) + 1), map(self._spare_uses.__contains__, names)))

    def remove_chain(self, names: Sequence[bytes]) -> None:
        is_shared = map(self._spare_uses.__contains__, reversed(names))
        kept = next(compress(range(len(names), 0, -1), is_shared), 0)
        if kept and (spare := self._spare_uses.pop(names[kept - 1]) - 1):
            self._spare_uses[names[kept - 1]] = spare
        self.difference_update(names[kept:])

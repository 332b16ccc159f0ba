"""A worker's side of the prefix index: the names that it holds, as numbered changes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from kvrelay.protocol.messages import CacheChanges


class CacheFeed:
    """Changes go straight to the gateways, except while a directory carries them."""

    def __init__(self, tell_gateways: Callable[[CacheChanges], None]) -> None:
        self.is_carried = False
        self._tell_gateways = tell_gateways
        self._names: set[bytes] = set()
        self._version = 0
        self._untaken: list[CacheChanges] | None = None  # None: no directory is collecting
        self._has_changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._names)

    def record(self, changes: CacheChanges) -> None:
        self._names.difference_update(changes.evicted)
        self._names.update(changes.stored)
        self._version += 1
        changes = CacheChanges(changes.stored, changes.evicted, self._version)
        if self._untaken is not None:
            self._untaken.append(changes)
            self._has_changed.set()
        if not self.is_carried:
            self._tell_gateways(changes)

    def listing(self) -> CacheChanges:
        self._version += 1
        return CacheChanges(list(self._names), [], self._version, is_listing=True)

    def start_over(self) -> CacheChanges:
        """Returns a listing. `take` then gives the changes that follow it."""
        self._untaken = []
        return self.listing()

    async def take(self, timeout: float) -> list[CacheChanges]:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._has_changed.wait()
        self._has_changed.clear()
        taken, self._untaken = self._untaken, []
        return taken or []

    def drop_directory(self) -> None:
        """What it was given may be lost, so the gateways are told everything again."""
        self._untaken = None
        if self.is_carried:
            self.is_carried = False
            self._tell_gateways(self.listing())

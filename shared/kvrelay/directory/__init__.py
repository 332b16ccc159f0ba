"""How gateways learn which workers exist, and which pages each one holds.

The directory only introduces and hints. Whether a worker is alive, a gateway hears from the worker
itself, and a stale entry in the index costs time and never correctness.
"""

from typing import Protocol

from kvrelay.directory.feed import CacheFeed
from kvrelay.protocol.messages import Announce, CacheChanges


class Mirror(Protocol):
    """A mirror is a gateway's copy of the directory."""

    def meet(self, info: Announce) -> None:
        """Is called again and again for each worker."""

    def cache_versions(self) -> dict[str, int]:
        """The workers whose caches it follows, by endpoint, and how far it has followed each."""

    def on_cache_changes(self, endpoint: str, changes: CacheChanges) -> None: ...


class Directory(Protocol):
    """Both calls run until they are cancelled, and outlast any outage."""

    async def advertise(self, worker: Announce, feed: CacheFeed) -> None:
        """Keeps a worker and its pages listed."""

    async def watch(self, mirror: Mirror) -> None:
        """Keeps a mirror current."""

"""Keeps responses for `previous_response_id`. Each API key has its own, up to a size and an age."""

import time
from collections import Counter, OrderedDict, defaultdict
from typing import Protocol

from kvrelay.options import GatewayOptions


class ResponseStore(Protocol):
    async def save(self, api_key: str | None, id: str, data: bytes) -> None:
        """Forgets the key's oldest responses to make room."""

    async def load(self, api_key: str | None, id: str) -> bytes | None: ...

    async def delete(self, api_key: str | None, id: str) -> bool:
        """Returns whether it was there."""


class MemoryStore:
    def __init__(self, options: GatewayOptions) -> None:
        self._max_bytes = options.response_store_mb * 2**20
        self._seconds = options.response_store_seconds
        # For each key, each id's time of expiry and data, the oldest first.
        self._saved = defaultdict[str | None, OrderedDict[str, tuple[float, bytes]]](OrderedDict)
        self._sizes: Counter[str | None] = Counter()

    async def save(self, api_key: str | None, id: str, data: bytes) -> None:
        self._saved[api_key][id] = time.monotonic() + self._seconds, data
        self._sizes[api_key] += len(data)
        self._forget_oldest()

    async def load(self, api_key: str | None, id: str) -> bytes | None:
        self._forget_oldest()
        return saved[1] if (saved := self._saved[api_key].get(id)) else None

    async def delete(self, api_key: str | None, id: str) -> bool:
        self._forget_oldest()
        return self._forget(api_key, id)

    def _forget_oldest(self) -> None:
        for key, saved in self._saved.items():
            while saved:
                id, (expires_at, _) = next(iter(saved.items()))
                if self._sizes[key] <= self._max_bytes and time.monotonic() < expires_at:
                    break
                self._forget(key, id)

    def _forget(self, api_key: str | None, id: str) -> bool:
        if saved := self._saved[api_key].pop(id, None):
            self._sizes[api_key] -= len(saved[1])
        return bool(saved)

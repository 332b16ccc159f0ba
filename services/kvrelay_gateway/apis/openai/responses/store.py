"""Keeps responses for `previous_response_id`. Each API key has its own, up to a size and an age."""

import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Protocol

from kvrelay.directory.redis import OUTAGES
from kvrelay.directory.redis_client import RedisAddress, RedisConnection
from kvrelay.net.auth import Credentials
from kvrelay.options import GatewayOptions
from kvrelay_gateway.errors import ApiError

MAX_RESPONSES_IN_REDIS = 4096  # of one key, since each save reads the list of them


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


class RedisStore:
    """All the gateways share it. Redis holds the text, and a signature in place of the key.

    {kvrelay:OWNER}:response:ID   the response
    {kvrelay:OWNER}:responses     list of "SIZE ID", the newest first
    """

    def __init__(self, url: str, credentials: Credentials, options: GatewayOptions) -> None:
        self._redis, self._credentials = RedisConnection(RedisAddress.parse(url)), credentials
        self._max_bytes = options.response_store_mb * 2**20
        self._ms = max(1, round(1000 * options.response_store_seconds))

    async def save(self, api_key: str | None, id: str, data: bytes) -> None:
        listing = f"{self._prefix(api_key)}responses"
        async with self._client() as redis:
            writes = redis.pipeline(transaction=True)
            writes.set(self._name(api_key, id), data, px=self._ms)
            writes.lpush(listing, f"{len(data)} {id}").pexpire(listing, self._ms)
            *_, entries = await writes.lrange(listing, 0, -1).execute()
            total = 0
            for count, entry in enumerate(entries, 1):
                size, _, old_id = entry.decode().partition(" ")
                total += int(size)
                if total > self._max_bytes or count > MAX_RESPONSES_IN_REDIS:
                    writes.delete(self._name(api_key, old_id)).lrem(listing, -1, entry)
            await writes.execute()

    async def load(self, api_key: str | None, id: str) -> bytes | None:
        async with self._client() as redis:
            data: bytes | None = await redis.get(self._name(api_key, id))
        return data

    async def delete(self, api_key: str | None, id: str) -> bool:
        async with self._client() as redis:
            return bool(await redis.delete(self._name(api_key, id)))

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[Any]:
        try:
            yield await self._redis.client()
        except OUTAGES as error:
            await self._redis.close()
            raise ApiError(503, "the store of responses, in Redis, is unavailable") from error

    def _name(self, api_key: str | None, id: str) -> str:
        return f"{self._prefix(api_key)}response:{id}"

    def _prefix(self, api_key: str | None) -> str:
        owner = self._credentials.sign(f"responses of {api_key or ''}".encode()).hex()
        return f"{{kvrelay:{owner}}}:"

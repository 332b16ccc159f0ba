"""The store of responses that several gateways share."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from kvrelay.directory.redis import OUTAGES
from kvrelay.directory.redis_client import RedisAddress, RedisConnection
from kvrelay.net.auth import Credentials
from kvrelay.options import GatewayOptions
from kvrelay_gateway.errors import ApiError

MAX_RESPONSES_IN_REDIS = 4096  # of one key, since each save reads the list of them


class RedisStore:
    """Redis holds the text, and a signature in place of the key.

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

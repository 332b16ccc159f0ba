"""The directory on Redis, which any number of gateways share.

{kvrelay}:workers     set of worker ids
{kvrelay}:lease:ID    the worker's signed `Announce`; it expires unless it is renewed
{kvrelay}:cache:ID    stream of its `CacheChanges`, from a listing onward, with versions as ids

The braces put all the keys into one slot of a Redis Cluster, so that one command can span them.
Each worker writes only its own keys, and writes them afresh whenever they are not as it left them.
So nothing here needs to be persisted, and no token or KV ever passes through.
"""

import asyncio
import hmac
import logging
import time
from contextlib import suppress

from redis import RedisError
from redis.exceptions import RedisClusterException

from kvrelay.directory import Mirror
from kvrelay.directory.feed import CacheFeed
from kvrelay.directory.redis_client import RedisAddress, RedisConnection
from kvrelay.net.addresses import is_on_loopback
from kvrelay.net.auth import Credentials
from kvrelay.protocol.messages import Announce, CacheChanges, decode, encode

logger = logging.getLogger(__name__)

LEASE_SECONDS = 10
RENEW_SECONDS = 0.5
POLL_SECONDS = 0.2  # for leases; changes to caches are pushed
BATCH_SECONDS = 0.01  # a pause that lets changes gather, so that a busy cluster takes few calls
ENTRY_WEIGHT = 4  # what an entry of a stream costs besides its names, in names
MIN_STREAM_WEIGHT = 4096
SIGNATURE_BYTES = 32
OUTAGES = RedisError, RedisClusterException, OSError

WORKERS_KEY = "{kvrelay}:workers"


def lease_key(worker_id: str) -> str:
    return f"{{kvrelay}}:lease:{worker_id}"


def cache_key(worker_id: str) -> str:
    return f"{{kvrelay}}:cache:{worker_id}"


class RedisDirectory:
    def __init__(self, url: str, credentials: Credentials) -> None:
        self._redis = RedisConnection(RedisAddress.parse(url))
        self._credentials = credentials
        self._is_down = False
        self._strangers: set[str] = set()

    async def workers(self) -> list[Announce]:
        """Lists them once, and lists none if Redis is unavailable."""
        try:
            return await self._read_leases()
        except OUTAGES:
            return []
        finally:
            await self._redis.close()

    async def advertise(self, worker: Announce, feed: CacheFeed) -> None:
        try:
            while _is_wanted():
                try:
                    await self._keep_listed(worker, feed)
                except OUTAGES as error:
                    await self._on_outage(error)
                feed.drop_directory()
                await asyncio.sleep(RENEW_SECONDS)
        finally:
            if not self._is_down:
                with suppress(*OUTAGES):
                    await (await self._redis.client()).delete(
                        lease_key(worker.id), cache_key(worker.id)
                    )
            await self._redis.close()

    async def watch(self, mirror: Mirror) -> None:
        workers: list[Announce] = []
        try:
            while _is_wanted():
                try:
                    workers = await self._read_leases()
                    self._note_success()
                except OUTAGES as error:
                    await self._on_outage(error)
                for worker in workers:  # in an outage too: one that was dropped may be back
                    mirror.meet(worker)
                until = time.monotonic() + POLL_SECONDS
                if not self._is_down:
                    with suppress(*OUTAGES):  # the next poll will say so
                        await self._follow_caches(workers, mirror, until)
                await asyncio.sleep(until - time.monotonic())
        finally:
            await self._redis.close()

    async def _keep_listed(self, worker: Announce, feed: CacheFeed) -> None:
        """Returns if Redis has lost something: to a flush, an eviction or a restart."""
        redis = await self._redis.client()
        await redis.sadd(WORKERS_KEY, worker.id)  # a listing is too large to build in vain
        announce, stream = encode(worker), cache_key(worker.id)
        lease = self._credentials.sign(announce) + announce
        batch, entries, weight = [feed.start_over()], 0, 0
        while _is_wanted():
            writes = redis.pipeline(transaction=True)
            for changes in batch:
                if changes.is_listing:
                    writes.delete(stream)
                    entries = weight = 0
                writes.xadd(stream, {"changes": encode(changes)}, id=f"{changes.version}-0")
                entries += 1
                weight += len(changes.stored) + len(changes.evicted) + ENTRY_WEIGHT
            writes.expire(stream, LEASE_SECONDS)
            writes.set(lease_key(worker.id), lease, ex=LEASE_SECONDS)
            writes.sadd(WORKERS_KEY, worker.id)
            *_, length = await writes.xlen(stream).execute()
            self._note_success()
            if length != entries:
                return
            feed.is_carried = True
            await asyncio.sleep(BATCH_SECONDS)
            is_long = weight > 3 * len(feed) + MIN_STREAM_WEIGHT
            batch = [feed.start_over()] if is_long else await feed.take(RENEW_SECONDS)

    async def _read_leases(self) -> list[Announce]:
        redis = await self._redis.client()
        ids = [each.decode(errors="replace") for each in await redis.smembers(WORKERS_KEY)]
        values = await redis.mget(map(lease_key, ids)) if ids else []
        leases = {id: lease for id, lease in zip(ids, values, strict=True) if lease}
        # It is sent even if nothing has expired, since only a write shows a demoted primary.
        await redis.srem(WORKERS_KEY, "", *(set(ids) - set(leases)))
        self._strangers.intersection_update(leases)
        return [worker for id, lease in leases.items() if (worker := self._open(id, lease))]

    def _open(self, id: str, lease: bytes) -> Announce | None:
        signature, body = lease[:SIGNATURE_BYTES], lease[SIGNATURE_BYTES:]
        try:
            if not hmac.compare_digest(signature, self._credentials.sign(body)):
                raise ValueError("its --cluster-secret-file or --cluster-encryption differs")
            if not isinstance(worker := decode(memoryview(body)), Announce):
                raise ValueError("its lease is malformed")
            if not (self._credentials.secret or is_on_loopback(worker.endpoint)):
                raise ValueError("it is off loopback, and there is no --cluster-secret-file")
        except ValueError as error:
            if id not in self._strangers:
                self._strangers.add(id)
                logger.warning("refused %.100r: %s", id, error)
            return None
        return worker

    async def _follow_caches(self, workers: list[Announce], mirror: Mirror, until: float) -> None:
        # A worker that took over another's address has the later start.
        by_age = sorted(workers, key=lambda each: each.started_at)
        stream_of = {each.endpoint: cache_key(each.id) for each in by_age}
        endpoint_of = {stream.encode(): endpoint for endpoint, stream in stream_of.items()}
        redis = await self._redis.client()
        while (wait_ms := int(1000 * (until - time.monotonic()))) > 0:
            versions = mirror.cache_versions()
            cursors = {stream_of[each]: versions[each] for each in versions.keys() & stream_of}
            if not cursors:
                return
            for stream, entries in await redis.xread(cursors, block=wait_ms):
                for entry_id, fields in entries:
                    mirror.on_cache_changes(endpoint_of[stream], _read_entry(entry_id, fields))
                await asyncio.sleep(0)  # many listings at once must not stall streams
            await asyncio.sleep(BATCH_SECONDS)

    async def _on_outage(self, error: Exception) -> None:
        await self._redis.close()
        if not self._is_down:
            self._is_down = True
            logger.warning("Redis is unavailable, so no new worker is found for now: %s", error)

    def _note_success(self) -> None:
        if self._is_down:
            self._is_down = False
            logger.info("Redis is available again")


def _is_wanted() -> bool:
    """Raises if the task has been cancelled, which redis-py can swallow on Python 3.11."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
    return True


def _read_entry(entry_id: bytes, fields: dict[bytes, bytes]) -> CacheChanges:
    """An unreadable entry reads as no change, so that it is passed."""
    with suppress(ValueError):
        if isinstance(changes := decode(memoryview(fields.get(b"changes", b""))), CacheChanges):
            return changes
    return CacheChanges([], [], int(entry_id.partition(b"-")[0]))

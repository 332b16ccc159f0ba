"""One contract for both directories, between a real worker presence and a real gateway roster."""

import asyncio
import random

import pytest

from kvrelay.directory import redis as redis_directory
from kvrelay.directory.redis import WORKERS_KEY, cache_key, lease_key
from kvrelay.net.auth import Credentials
from tests.support.directory import World, eventually
from tests.support.tools import RedisServer


@pytest.fixture(params=["embedded", "redis"])
async def world(request):
    world = World(RedisServer().start() if request.param == "redis" else None)
    yield world
    for member in world.members:
        await member.stop()
    world.registry.close()
    if world.redis:
        world.redis.__exit__()


only_redis = pytest.mark.parametrize("world", ["redis"], indirect=True)


async def test_workers_are_found_whoever_starts_first_and_are_gone_when_they_leave(world):
    early = world.worker("early")
    early.change([b"a", b"b"])
    gateway = world.gateway()
    await gateway.shows(early={b"a", b"b"})
    world.worker("late").change([b"a"])
    await gateway.shows(early={b"a", b"b"}, late={b"a"})
    await early.stop()
    await gateway.shows(late={b"a"})


async def test_a_restarted_gateway_catches_up(world):
    worker, gateway = world.worker("w"), world.gateway()
    worker.change([b"a", b"b"])
    await gateway.shows(w={b"a", b"b"})
    await gateway.stop()
    worker.change([b"c"], [b"b"])
    await world.gateway().shows(w={b"a", b"c"})


async def test_a_worker_with_another_secret_is_not_found(world):
    world.worker("stranger", Credentials(b"guess"))
    world.worker("member")
    await (gateway := world.gateway()).shows(member=set())
    await asyncio.sleep(0.6)
    assert gateway.index == {"member": set()}


async def test_the_mirror_converges_after_any_changes_and_flushes(world, monkeypatch):
    monkeypatch.setattr(redis_directory, "MIN_STREAM_WEIGHT", 50)
    monkeypatch.setattr(redis_directory, "RENEW_SECONDS", 0.02)
    rng, gateway = random.Random(0), world.gateway()
    workers = {id: world.worker(id) for id in "ab"}
    for turn in range(1, 601):
        names = [bytes([each]) for each in rng.sample(range(40), 6)]
        workers[rng.choice("ab")].change(names[:3], names[3:])
        if world.redis and rng.random() < 0.02:
            world.redis.client.flushall()
        await asyncio.sleep(rng.choice([0, 0, 0.005]))
        if turn % 100 == 0:
            await gateway.shows(**{id: each.names for id, each in workers.items()})
    if world.redis:
        assert world.redis.client.xlen(cache_key("a")) < 60  # it is rewritten, and does not grow


@only_redis
async def test_changes_travel_through_redis_and_junk_there_is_passed(world):
    worker, gateways = world.worker("w"), [world.gateway(), world.gateway()]
    await eventually(lambda: worker.feed.is_carried and all(each.index for each in gateways))
    client = world.redis.client
    client.sadd(WORKERS_KEY, "junk", b"\xff")
    client.set(lease_key("junk"), b"junk")
    worker.change([b"a name"])
    for gateway in gateways:
        await gateway.shows(w={b"a name"})
    assert b"a name" in client.xrevrange(cache_key("w"), count=1)[0][1][b"changes"]


@only_redis
async def test_the_lease_of_a_worker_that_died_runs_out(world, monkeypatch):
    monkeypatch.setattr(redis_directory, "LEASE_SECONDS", 1)
    worker, client = world.worker("w"), world.redis.client
    await world.gateway().shows(w=set())
    await asyncio.sleep(1.5)
    assert client.exists(lease_key("w"), cache_key("w")) == 2  # renewed
    worker.feed.take = lambda _: asyncio.Future()  # it never writes again
    await eventually(lambda: not client.keys())


@only_redis
@pytest.mark.slow
async def test_both_sides_stop_whenever_they_are_cancelled(world):
    for turns in range(60):
        members = world.worker("w"), world.gateway()
        for _ in range(turns):
            await asyncio.sleep(0)
        async with asyncio.timeout(20):
            await asyncio.gather(*(member.stop() for member in members))

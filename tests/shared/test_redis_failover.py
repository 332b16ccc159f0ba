"""Real Sentinels, a real Cluster and Valkey, each losing its primary."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from kvrelay.directory.redis import WORKERS_KEY, cache_key
from kvrelay.directory.redis_client import RedisAddress
from tests.support.directory import World, eventually
from tests.support.server import wait_for
from tests.support.tools import RedisServer, free_port

QUICK_SYNC = "--save", "", "--repl-diskless-sync-delay", "0"


@pytest.fixture(params=["redis-server", "valkey-server"])
def start(request):
    with ExitStack() as stack:
        yield lambda *words: stack.enter_context(RedisServer(*words, program=request.param)).start()


def start_pair(start):
    primary = start(*QUICK_SYNC)
    replica = start(*QUICK_SYNC, "--replicaof", "127.0.0.1", str(primary.port))
    wait_for(lambda: is_following(replica), "the replica")
    return primary, replica


def is_following(replica):
    return replica.client.info("replication").get("master_link_status") == "up"


async def survives(url, fail_over, successor):
    """A worker and a gateway from before the failover must meet newcomers from after it."""
    world = World(SimpleNamespace(url=url))
    try:
        worker, gateway = world.worker("early"), world.gateway()
        worker.change([b"a"])
        await gateway.shows(early={b"a"})
        await eventually(lambda: worker.feed.is_carried)
        await asyncio.to_thread(fail_over)
        worker.change([b"after the failover"])
        world.worker("late")
        for each in (gateway, world.gateway()):
            await each.shows(early=worker.names, late=set())
        await eventually(lambda: "after the" in str(successor.client.xrange(cache_key("early"))))
    finally:
        for member in world.members:
            await member.stop()
        world.registry.close()


async def test_sentinels(start, tmp_path):
    primary, replica = start_pair(start)
    (settings := tmp_path / "sentinel.conf").write_text(
        f"sentinel monitor cache 127.0.0.1 {primary.port} 1\n"
        "sentinel down-after-milliseconds cache 300\n"
    )
    sentinel = start(str(settings), "--sentinel")
    wait_for(lambda: sentinel.client.sentinel_slaves("cache"), "the sentinel to see the replica")

    def fail_over():
        primary.kill()
        wait_for(lambda: replica.client.info("replication")["role"] == "master", "the failover")

    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"  # the first is down
    await survives(f"redis+sentinel://{hosts}/cache/0", fail_over, replica)


async def test_a_cluster(start):
    def node():
        ports = "--cluster-port", str(free_port()), "--cluster-node-timeout", "1000"
        return start(*QUICK_SYNC, "--cluster-enabled", "yes", *ports)

    def cluster(server, *words):
        return server.client.execute_command("CLUSTER", *words)

    seed, primary, replica = nodes = node(), node(), node()
    slot = cluster(seed, "KEYSLOT", WORKERS_KEY)
    cluster(seed, "ADDSLOTSRANGE", 0, slot - 1)
    cluster(primary, "ADDSLOTSRANGE", slot, 16383)
    for each in nodes[:2]:
        bus = each.client.config_get("cluster-port")["cluster-port"]
        cluster(replica, "MEET", "127.0.0.1", each.port, bus)
    wait_for(lambda: all(b"state:ok" in cluster(each, "INFO") for each in nodes), "the cluster")
    cluster(replica, "REPLICATE", cluster(primary, "MYID"))
    wait_for(lambda: is_following(replica), "the replica")

    def fail_over():
        primary.kill()
        cluster(replica, "FAILOVER", "TAKEOVER")

    await survives(seed.url, fail_over, replica)


async def test_a_primary_behind_one_address_that_is_demoted_with_its_connections_open(start):
    primary, replica = start_pair(start)
    target = [primary]

    async def pipe(reader, writer):
        try:
            while data := await reader.read(2**16):
                writer.write(data)
        finally:
            writer.close()

    async def forward(reader, writer):
        theirs = await asyncio.open_connection("127.0.0.1", target[0].port)
        await asyncio.gather(
            pipe(reader, theirs[1]), pipe(theirs[0], writer), return_exceptions=True
        )

    def fail_over():
        replica.client.replicaof("NO", "ONE")
        primary.client.replicaof("127.0.0.1", free_port())
        target[0] = replica

    proxy = await asyncio.start_server(forward, "127.0.0.1", 0)
    await survives(f"valkey://127.0.0.1:{proxy.sockets[0].getsockname()[1]}", fail_over, replica)
    proxy.close()


@pytest.mark.parametrize(
    ("url", "hosts", "primary", "single"),
    [
        ("redis://:p%40ss@h/2", [("h", 6379)], None, "redis://:p%40ss@h/2"),
        ("valkeys://[::1]:7", [("::1", 7)], None, "rediss://[::1]:7"),
        ("redis+cluster://a:1,b:2", [("a", 1), ("b", 2)], None, "redis://a:1"),
        (
            "rediss+sentinel://u:p@a,b:2/main/3?sentinel_password=s",
            [("a", 26379), ("b", 2)],
            "main",
            "rediss://u:p@a/3?sentinel_password=s",
        ),
    ],
)
def test_addresses(url, hosts, primary, single):
    assert RedisAddress.parse(url) == (hosts, primary, single)

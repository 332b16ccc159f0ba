import signal

import pytest

from tests.support.cluster import Cluster
from tests.support.models import prompt
from tests.support.server import cached_tokens, tokens_of, wait_for


@pytest.fixture(scope="module")
def started_without_redis(llama):
    with Cluster(llama.folder, with_redis=False) as cluster:
        gateway, workers = cluster.gateway(), [cluster.decode() for _ in range(2)]
        for service in (gateway, *workers):
            service.find("Redis is unavailable")
        assert [gateway.call(path)[0] for path in ("/health", "/ready")] == [200, 503]
        cluster.redis.start()
        gateway.wait_to_see(*workers)
        yield cluster, gateway, workers


def kill(redis):
    redis.kill()
    yield
    redis.start()


def pause(redis):
    redis.process.send_signal(signal.SIGSTOP)
    yield
    redis.process.send_signal(signal.SIGCONT)


def flush(redis):
    redis.client.flushall()
    yield


def evict(redis):
    redis.client.config_set("maxmemory-policy", "allkeys-lru")
    redis.client.config_set("maxmemory", 1)
    wait_for(lambda: redis.client.dbsize() == 0, "evictions")
    yield
    redis.client.config_set("maxmemory", 0)


def roll_back(redis):
    redis.client.save()
    yield
    redis.kill()
    redis.start()


@pytest.mark.parametrize(
    "outage",
    [kill, pause, *(pytest.param(x, marks=pytest.mark.slow) for x in (flush, evict, roll_back))],
)
def test_serving_goes_on_and_the_index_rebuilds(started_without_redis, llama, outage):
    cluster, gateway, workers = started_without_redis
    prompts = [prompt(100, f"{outage.__name__}{index}") for index in range(4)]
    for _ in outage(cluster.redis):
        replies = [gateway.complete(each, 4) for each in prompts]
        assert list(map(tokens_of, replies)) == [llama.greedy(each, 4) for each in prompts]
        gateway.wait_for_index()  # which the workers now feed directly
        assert [cached_tokens(gateway.complete(each, 1)) for each in prompts[::-1]] == [96] * 4

    # Only Redis can tell a new gateway who is there.
    newcomer = cluster.gateway()
    newcomer.wait_to_see(*workers)
    newcomer.wait_for_index()
    assert [cached_tokens(newcomer.complete(each, 1)) for each in prompts[::-1]] == [96] * 4
    assert newcomer.stop() == 0
    assert "dropped" not in gateway.log

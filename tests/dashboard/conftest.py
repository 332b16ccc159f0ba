import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope="module")
def cluster(llama):
    """Workers whose replies last long enough to be watched, and which draft. Tests add gateways."""
    with Cluster(llama.folder, MAX_TOTAL_TOKENS=2048) as cluster:
        decode = cluster.decode("--speculative", "ngram", fault="dawdles")
        cluster.workers = [cluster.prefill(), decode]
        yield cluster


@pytest.fixture
def start_gateway(cluster):
    """Its workers' caches are empty, and it calls them with the first of its keys."""
    started = []

    def start(*flags, keys=(), **more):
        flags = [*flags, *(part for key in keys for part in ("--api-key", key))]
        started.append(gateway := cluster.gateway(*flags, **more))
        gateway.headers = {"Authorization": f"Bearer {keys[0]}"} if keys else {}
        gateway.wait_to_see(*cluster.workers)
        gateway.ok("/flush_cache", {})
        return gateway

    yield start
    for gateway in started:
        gateway.kill()

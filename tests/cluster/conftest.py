import pytest

from tests.support.cluster import Cluster


@pytest.fixture
def cluster(llama):
    with Cluster(llama.folder) as cluster:
        yield cluster

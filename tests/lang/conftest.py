import pytest

import kvrelay as sgl
from tests.support.server import Client


@pytest.fixture(scope="session")
def runtime(llama):
    options = {"device": "cpu", "served_model_name": "tiny", "local_prefill_tokens": 32}
    with sgl.Runtime(llama.folder, api_key="key", cuda_graphs=False, **options) as runtime:
        yield runtime
    assert "Traceback" not in runtime.log


@pytest.fixture
def backend(runtime):
    sgl.set_default_backend(runtime)
    yield runtime
    sgl.set_default_backend(None)


@pytest.fixture(scope="session")
def client(runtime):
    client = Client()
    client.url, client.headers = runtime.url, {"Authorization": "Bearer key"}
    return client

import pytest

from tests.support.server import Server


@pytest.fixture(scope="session")
def server(llama):
    """Hands off every full page, in small chunks, with a pool smaller than the context."""
    flags = "--local-prefill-tokens 0 --max-step-tokens 64 --max-total-tokens 1536"
    with Server(llama.folder, "--served-model-name", "tiny", *flags.split()) as server:
        yield server
        server.wait_until_idle()

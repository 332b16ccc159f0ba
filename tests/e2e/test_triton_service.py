import pytest

from tests.support.models import prompt
from tests.support.server import Server, tokens_of


@pytest.mark.slow
@pytest.mark.interpreter
def test_both_workers_on_interpreted_triton_kernels_give_transformers_tokens(tiny):
    model, tokens = tiny("qwen3"), prompt(40)
    flags = ("--kernels", "triton", "--local-prefill-tokens", 0)
    with Server(model.folder, *flags, env={"TRITON_INTERPRET": "1"}) as server:
        reply = server.complete(tokens, 5)
    assert server.log.count("triton kernels") == 2
    assert tokens_of(reply) == model.greedy(tokens, 5)
    assert reply["stats"]["transferred_tokens"] == 32

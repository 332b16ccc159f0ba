"""Two workers on one card, and one worker on two."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.models import prompt
from tests.support.server import Server, read_metrics, tokens_of, wait_for

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def heavy(llama, tmp_path_factory):
    """A shape that is nearly all weights."""
    folder = Path(shutil.copytree(llama.folder, tmp_path_factory.mktemp("heavy") / "model"))
    config = json.loads((folder / "config.json").read_text())
    shape = {"num_hidden_layers": 32, "hidden_size": 1536, "intermediate_size": 2**15}
    (folder / "config.json").write_text(json.dumps(config | shape | {"head_dim": 64}))
    return str(folder), 32 * 3 * 1536 * 2**15 * 2


@pytest.mark.real_gpu
def test_the_weights_are_held_once_and_outlive_either_worker(heavy):
    folder, weight_bytes = heavy
    flags = "--load-format dummy --dtype bfloat16 --max-total-tokens 4096 --max-step-tokens 256"
    free = torch.cuda.mem_get_info()[0]
    with Server(folder, *flags.split(), "--prefill", 2, device="cuda") as server:
        assert weight_bytes < free - torch.cuda.mem_get_info()[0] < 2 * weight_bytes
        expected = tokens_of(server.complete(prompt(300), 8))
        for name in ("prefill-0", "decode-0", "prefill-1"):
            (dead := server.children()[name]).kill()

            def is_replaced(dead=dead):
                workers = [each for each in server.workers() if each["pid"] != dead.pid]
                return [each["state"] for each in workers] == ["ready"] * 3

            wait_for(is_replaced, name, timeout=200)
            assert tokens_of(server.complete(prompt(300), 8, cache_salt=name)) == expected
        metrics = read_metrics(server.workers("decode")[0]["metrics_url"])
        assert metrics["kvrelay_outbox_bytes_total"] > 0


@pytest.mark.parametrize("flags", ["--kv-transfer frames", "--no-share-memory", "--tp-size 2"])
def test_other_arrangements_give_transformers_tokens(llama, flags):
    if "--tp-size" in flags and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with Server(llama.folder, "--max-total-tokens", 4096, *flags.split(), device="cuda") as server:
        reply = server.complete(prompt(300), 20)
    assert tokens_of(reply) == llama.greedy(prompt(300), 20)
    assert reply["stats"]["transferred_tokens"] > 0

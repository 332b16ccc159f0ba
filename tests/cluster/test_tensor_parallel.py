"""Workers of several ranks, as real processes over gloo."""

import signal

import psutil
import pytest

from tests.support.cluster import Cluster
from tests.support.models import FAMILIES, prompt
from tests.support.server import cached_tokens, is_running, streamed_tokens, tokens_of, wait_for


def followers(worker):
    return psutil.Process(worker.pid).children()


def test_any_size_hands_off_to_any_other_and_gives_transformers_tokens(tiny):
    model = tiny("qwen3")  # its three KV heads do not divide evenly
    with Cluster(model.folder) as cluster:
        gateway, prefill, decode = (
            cluster.gateway(),
            cluster.prefill("--tp-size", 2),
            cluster.decode(),
        )
        gateway.wait_to_see(prefill, decode)
        reply = gateway.complete(prompt(150), 12)
        assert tokens_of(reply) == model.greedy(prompt(150), 12)
        assert reply["stats"]["transferred_tokens"] == 144

        wide = cluster.decode("--tp-size", 2, "--host-cache-gb", 0.01, "--max-total-tokens", 256)
        assert decode.stop() == 0
        gateway.wait_to_see(prefill, wide)
        first, second = prompt(150, seed=1), prompt(200, seed=2)
        for each in (first, second):  # the second pushes the first out to host memory
            assert tokens_of(gateway.complete(each, 20)) == model.greedy(each, 20)
        # Prefill fetches the reply's pages back, and takes its ranks' heads from them.
        turn = first + model.greedy(first, 20) + prompt(50, seed=3)
        reply = gateway.complete(turn, 12)
        assert (tokens_of(reply), cached_tokens(reply)) == (model.greedy(turn, 12), 160)

        ranks = followers(prefill) + followers(wide)
        assert len(ranks) == 2
        assert (prefill.stop(), wide.stop()) == (0, 0)
        wait_for(lambda: not any(map(is_running, ranks)), "the ranks' end")


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=() if each in ("gemma4-moe", "deepseek-v3") else pytest.mark.slow)
        for each in FAMILIES
        if each != "through-transformers"
    ],
)
def test_each_family_on_two_ranks(tiny, family):
    model = tiny(family)
    with Cluster(model.folder) as cluster:
        gateway, wide = cluster.gateway(), cluster.decode("--tp-size", 2)
        gateway.wait_to_see(cluster.prefill("--tp-size", 2), wide)
        reply = gateway.complete(prompt(150), 12)
        assert tokens_of(reply) == model.greedy(prompt(150), 12)
        assert reply["stats"]["transferred_tokens"] == 144


@pytest.mark.slow
def test_ranks_die_as_one_and_the_stream_resumes(tiny):
    model = tiny("llama3")
    with Cluster(model.folder) as cluster:
        gateway, wide = cluster.gateway(), cluster.decode("--tp-size", 2, fault="dawdles")
        gateway.wait_to_see(wide)
        stream = gateway.stream(prompt(40), 200)
        events = [next(stream) for _ in range(5)]
        followers(wide)[0].kill()
        assert wide.wait() == 1
        assert "rank" in wide.log.splitlines()[-1]

        spare = cluster.decode("--tp-size", 2)
        events += stream
        assert streamed_tokens(events) == model.greedy(prompt(40), 200)
        assert events[-1]["stats"]["resumes"] == 1

        (stopped,) = followers(spare)
        stopped.send_signal(signal.SIGSTOP)
        spare.kill()
        wait_for(lambda: not is_running(stopped), "the rank's end")


@pytest.mark.slow
def test_more_ranks_than_kv_heads(llama):
    with Cluster(llama.folder) as cluster:
        gateway, workers = cluster.gateway(), (cluster.prefill("--tp-size", 6), cluster.decode())
        gateway.wait_to_see(*workers)
        assert tokens_of(gateway.complete(prompt(70), 8)) == llama.greedy(prompt(70), 8)


def test_a_size_that_cannot_divide_the_heads_is_refused(llama):
    with Cluster(llama.folder) as cluster:
        worker = cluster.decode("--tp-size", 5)
        assert worker.wait() == 2
        assert "cannot divide 6 heads over 2 KV heads; any size up to 2 can" in worker.log

"""Other weights replace a cluster's, under load, and a hub's branch moves under a cluster."""

import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Event

import pytest

from tests.support.hub import Hub
from tests.support.models import prompt
from tests.support.server import cached_tokens, streamed_tokens, tokens_of, wait_for


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    return llama.fine_tuned(tmp_path_factory.mktemp("tuned"))


def test_a_swap_under_load_fails_no_request_and_mixes_no_weights(cluster, llama, tuned):
    gateway, old = cluster.gateway(), [cluster.prefill(), cluster.decode(fault="dawdles")]
    gateway.wait_to_see(*old)
    replies, is_over = [], Event()

    def keep_asking(seed):
        for turn in count():
            tokens = prompt(60, (seed + turn) % 3)
            replies.append((tokens, list(gateway.stream(tokens, 30, n=2))))
            if is_over.is_set():
                return

    def versions():
        return [events[0]["system_fingerprint"].partition("-")[0] for _, events in replies]

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking, seed) for seed in range(4)]
        try:
            wait_for(lambda: len(replies) > 4, "the old weights' replies")
            new = [
                start("--weight-version", "v2", model=tuned.folder)
                for start in (cluster.prefill, cluster.decode)
            ]
            gateway.wait_to_see(*old, *new)
            assert [x["weight_version"] for x in gateway.workers()].count("v2") == 2
            assert [each.stop() for each in old] == [0, 0]
            wait_for(lambda: versions()[-8:] == ["v2"] * 8, "the new weights' replies")
        finally:
            is_over.set()
        for client in clients:
            client.result()

    assert len({events[0]["system_fingerprint"] for _, events in replies}) == 2
    assert llama.greedy(prompt(60, 0), 30) != tuned.greedy(prompt(60, 0), 30)
    for (tokens, events), version in zip(replies, versions(), strict=True):
        assert len({each["system_fingerprint"] for each in events}) == 1
        for index in range(2):
            own = [each for each in events if each["choices"][0]["index"] == index]
            assert streamed_tokens(own) == (tuned if version == "v2" else llama).greedy(tokens, 30)


def test_a_stream_is_resumed_only_on_its_own_weights(cluster, llama, tuned):
    gateway = cluster.gateway("--resume-timeout-seconds", 10)
    first = cluster.decode("--weight-version", "v1", fault="dawdles")
    gateway.wait_to_see(first)
    events = gateway.stream(prompt(40), 400)
    seen = [next(events)]
    first.send_signal(signal.SIGSTOP)
    new = cluster.decode("--weight-version", "v2", model=tuned.folder)
    gateway.wait_to_see(first, new)
    reply = gateway.complete(prompt(40), 5)
    assert (tokens_of(reply), cached_tokens(reply)) == (tuned.greedy(prompt(40), 5), 0)

    first.kill()
    unlabelled = cluster.decode(model=tuned.folder)
    impostor = cluster.decode("--weight-version", "v1", model=tuned.folder)
    again = cluster.decode("--weight-version", "v1")
    assert streamed_tokens([*seen, *events]) == llama.greedy(prompt(40), 400)
    for worker in (unlabelled, impostor):
        gateway.find(f"refused {worker.id}: it runs another model")
    gateway.wait_to_see(new, again)


def test_a_worker_that_joins_later_takes_the_clusters_commit(cluster, llama, tuned, tmp_path):
    def start(role, name, *flags):
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / name)}
        return getattr(cluster, role)(
            *flags, model="maker/model", fault="rereads_hub", variables=variables
        )

    with Hub() as hub:
        hub.push(llama.folder)
        gateway, first = start("gateway", "gateway"), start("decode", "first")
        gateway.wait_to_see(first)
        commit = hub.push(tuned.folder)
        scaled_up = start("decode", "scaled up")
        rolled = start("decode", "rolled", "--revision", commit, "--weight-version", "v2")
        gateway.wait_to_see(first, scaled_up, rolled)
        assert tokens_of(gateway.complete(prompt(30), 9)) == tuned.greedy(prompt(30), 9)
        absent = start("decode", "absent", "--revision", "v9")
        assert absent.wait() == 2
        assert absent.find("no branch, tag or commit 'v9'")

"""Workers that die, stop, hang, drain and differ."""

import asyncio
import json
import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import psutil
import pytest

from tests.support.cluster import Cluster
from tests.support.models import prompt
from tests.support.role_process import MARK
from tests.support.server import GREEDY, cached_tokens, streamed_tokens, tokens_of, wait_for
from tests.support.tools import free_port

SAMPLED = {"temperature": 1, "seed": 11, "frequency_penalty": 0.1, "top_p": 0.95}
IMPATIENT = {"HEARTBEAT_TIMEOUT_SECONDS": 2}


def runner_of(gateway, workers):
    pid = wait_for(lambda: [w["pid"] for w in gateway.workers("decode") if w["running"]], "a job")
    return next(each for each in workers if each.pid == pid[0])


@pytest.mark.parametrize("fault", ["crashes", "stops"])
def test_a_prefill_worker_lost_in_mid_transfer_is_replaced(llama, fault):
    with Cluster(llama.folder, **IMPATIENT) as cluster:
        gateway, decode = cluster.gateway(), cluster.decode(fault="dawdles")
        victim = cluster.prefill(fault=fault)
        gateway.wait_to_see(decode, victim)
        tokens = prompt(500) + MARK + prompt(200)
        gateway.complete(tokens[:250], 1)  # so that the victim is the one that is chosen
        spare = cluster.prefill()
        gateway.wait_to_see(decode, victim, spare)

        reply = gateway.complete(tokens, 4)
        assert tokens_of(reply) == llama.greedy(tokens, 4)
        assert (reply["stats"]["prefill_worker"], cached_tokens(reply)) == (spare.id, 240)
        assert reply["stats"]["model_steps"] == 4  # so the decode worker computed no chunk of it

        victim.send_signal(signal.SIGCONT)
        gateway.wait_to_see(decode, spare, *([victim] if fault == "stops" else []))
        gateway.wait_until_idle()


def test_streams_go_on_while_a_prefill_worker_is_stopped_in_mid_transfer(llama):
    with Cluster(
        llama.folder, HEARTBEAT_TIMEOUT_SECONDS=300, TRANSFER_TIMEOUT_SECONDS=300
    ) as cluster:
        gateway, decode, victim = (
            cluster.gateway(),
            cluster.decode(),
            cluster.prefill(fault="stops"),
        )
        gateway.wait_to_see(decode, victim)
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(gateway.complete, tokens := prompt(500) + MARK + prompt(200), 4)
            wait_for(lambda: psutil.Process(victim.pid).status() == "stopped", "the fault")
            arrived = streamed_tokens(gateway.stream(prompt(5), 60))
            was_waiting = not reply.done()
            victim.send_signal(signal.SIGCONT)
        assert (len(arrived), was_waiting) == (60, True)
        assert tokens_of(reply.result()) == llama.greedy(tokens, 4)


@pytest.mark.parametrize(
    "signum", [pytest.param(signal.SIGKILL, marks=pytest.mark.slow), signal.SIGSTOP]
)
def test_a_sampled_stream_resumes_on_another_decode_worker(llama, signum):
    with Cluster(llama.folder, **IMPATIENT) as cluster:
        gateway, prefill = cluster.gateway(), cluster.prefill()
        decodes = [cluster.decode(fault="dawdles") for _ in range(2)]
        gateway.wait_to_see(prefill, *decodes)
        expected = gateway.complete(prompt(200), 200, logprobs=0, **SAMPLED)["choices"][0]
        gateway.wait_until_idle()

        stream = gateway.stream(prompt(200), 200, logprobs=0, **SAMPLED)
        events = list(islice(stream, 10))
        victim = runner_of(gateway, decodes)
        victim.send_signal(signum)
        events += stream
        assert streamed_tokens(events) == expected["token_ids"]
        choices = [event["choices"][0] for event in events]
        assert "".join(each["text"] for each in choices) == expected["text"]
        logprobs = [value for each in choices for value in each["logprobs"]["token_logprobs"]]
        assert logprobs == expected["logprobs"]["token_logprobs"]
        assert events[-1]["stats"]["resumes"] == gateway.metrics()["kvrelay_resumes_total"] == 1
        assert f"{events[0]['id']}: resuming" in gateway.log

        if signum == signal.SIGSTOP:  # it wakes with a stream that nobody wants any more
            victim.send_signal(signal.SIGCONT)
            gateway.wait_to_see(prefill, *decodes)
        gateway.wait_until_idle()


@pytest.mark.slow
def test_streams_are_held_for_the_only_decode_worker_and_fail_if_it_never_returns(cluster, llama):
    gateway = cluster.gateway("--resume-timeout-seconds", 5)
    decode = cluster.decode("--peer-port", port := free_port(), fault="dawdles")
    gateway.wait_to_see(decode)
    stream = gateway.stream(prompt(50), 200)
    events = list(islice(stream, 5))
    decode.kill()
    wait_for(lambda: gateway.call("/ready")[0] == 503, "/ready to fail")
    # At the same address, as in a restarted container, and while the old lease is still there.
    decode = cluster.decode("--peer-port", port, fault="dawdles")
    events += stream
    assert streamed_tokens(events) == llama.greedy(prompt(50), 200)
    assert events[-1]["stats"]["decode_worker"] == decode.id
    gateway.wait_for_index()

    stream = gateway.stream(prompt(5), 2000)
    next(stream)
    decode.kill()
    *_, last = stream
    assert last["error"]["message"] == "no decode worker has been ready for 5 s"
    assert gateway.metrics()["kvrelay_requests_total", "failed"] == 1


async def test_no_request_fails_while_every_role_is_drained_and_replaced(cluster, llama):
    prompts = [prompt(80, index % 5) + prompt(20, index % 25) for index in range(25)]
    gateways, workers = [cluster.gateway()], [cluster.prefill(), cluster.decode(fault="dawdles")]
    gateways[0].wait_to_see(*workers)
    upcoming, replies = cycle(prompts), []

    async def keep_sending():
        while not disturbance.done():
            async with (gateway := gateways[-1]).session() as session:
                tokens = next(upcoming)
                replies.append((tokens, await gateway.post(session, tokens, 24)))

    async def after(count):
        while len(replies) < count:
            await asyncio.sleep(0.01)

    def replace_worker(index, start):
        old, workers[index] = workers[index], start(fault="dawdles")
        wait_for(lambda: len(gateways[-1].workers()) == 3, "the newcomer")
        assert old.stop() == 0

    async def disturb():
        await after(20)
        await asyncio.to_thread(replace_worker, 0, cluster.prefill)
        await after(len(replies) + 24)
        await asyncio.to_thread(replace_worker, 1, cluster.decode)
        await asyncio.to_thread((successor := cluster.gateway()).wait_to_see, *workers)
        gateways.append(successor)
        await after(len(replies) + 1)  # for requests that were on their way to the old one
        assert await asyncio.to_thread(gateways[0].stop) == 0
        await after(len(replies) + 24)

    disturbance = asyncio.create_task(disturb())
    await asyncio.gather(disturbance, *(keep_sending() for _ in range(12)))
    for tokens, reply in replies:
        assert tokens_of(reply) == llama.greedy(tokens, 24)
    gateways[-1].wait_until_idle()
    assert [service.stop() for service in (*workers, gateways[-1])] == [0, 0, 0]
    assert not cluster.redis.client.keys("kvrelay:lease:*")


def test_a_stream_that_outlasts_a_drain_moves_on(cluster, llama):
    gateway, old = (
        cluster.gateway(),
        cluster.decode("--drain-timeout-seconds", 0.3, fault="dawdles"),
    )
    gateway.wait_to_see(old)
    stream = gateway.stream(prompt(5), 400)
    events = [next(stream)]
    assert old.stop() == 0
    cluster.decode()
    events += stream
    assert streamed_tokens(events) == llama.greedy(prompt(5), 400)
    assert events[-1]["stats"]["resumes"] == 1


def test_a_hung_worker_exits_and_its_request_is_finished_elsewhere(cluster, llama):
    gateway, hung = cluster.gateway(), cluster.decode("--hang-timeout-seconds", 1, fault="hangs")
    gateway.wait_to_see(hung)
    tokens = prompt(62) + MARK  # which ends in the second step
    stream = gateway.stream(tokens, 5)
    with ThreadPoolExecutor(1) as pool:
        events = pool.submit(list, stream)
        assert hung.wait() == 1
        cluster.decode()
    assert streamed_tokens(events.result()) == llama.greedy(tokens, 5)
    assert "hung: its step has finished no layer in 1 s" in hung.log


def test_a_step_longer_than_every_timeout_is_waited_for_while_it_makes_progress(llama):
    seconds = dict.fromkeys(("HEARTBEAT", "HANG", "TRANSFER"), 1.5)
    with Cluster(
        llama.folder, **{f"{k}_TIMEOUT_SECONDS": v for k, v in seconds.items()}
    ) as cluster:
        gateway, workers = cluster.gateway(), [cluster.prefill(fault="crawls"), cluster.decode()]
        gateway.wait_to_see(*workers)
        stats = gateway.complete(MARK + prompt(100), 1)["stats"]
        assert stats["prefill_ms"] > 3000
        assert (stats["transferred_tokens"], stats["resumes"]) == (96, 0)
        assert "dropped" not in gateway.log


def test_a_request_that_keeps_killing_workers_fails_and_its_neighbours_do_not(cluster, llama):
    gateway, decodes = cluster.gateway(), [cluster.decode(fault="crashes")]
    gateway.wait_to_see(*decodes)
    neighbours = [gateway.stream(prompt(5, seed), 600) for seed in range(3)]
    events = [[next(stream)] for stream in neighbours]
    with ThreadPoolExecutor(1) as pool:
        poisoned = pool.submit(gateway.call, "/v1/completions", {"prompt": MARK} | GREEDY)
        for _ in range(4):
            assert decodes[-1].wait() == -signal.SIGKILL
            decodes.append(cluster.decode(fault="crashes"))
    status, reply = poisoned.result()
    assert (status, reply["error"]["message"]) == (
        500,
        "4 decode workers in a row died with this request",
    )
    for seed, stream in enumerate(neighbours):
        assert streamed_tokens([*events[seed], *stream]) == llama.greedy(prompt(5, seed), 600)
    assert decodes[-1].is_alive


def test_a_request_sized_for_a_worker_that_left_blocks_nobody(cluster):
    gateway, large = cluster.gateway(), cluster.decode(fault="dawdles")
    gateway.wait_to_see(large)
    streams = [gateway.stream(prompt(length), 1000) for length in (600, 5)]
    firsts = [next(stream) for stream in streams]
    large.kill()
    cluster.decode("--max-total-tokens", 256)
    *_, last = streams[0]
    assert "hold only 256 tokens" in last["error"]["message"]
    events = [firsts[1], *streams[1]]
    assert (len(streamed_tokens(events)), events[-1]["choices"][0]["finish_reason"]) == (
        251,
        "length",
    )


def test_workers_of_another_model_are_refused_by_name(cluster, llama, tiny):
    good = cluster.decode("--max-model-len", 1000)  # a limit, which does not make another model
    good.find("ready")
    others = {
        "weights dummy": cluster.decode("--load-format", "dummy"),
        "dtype float16 against float32": cluster.prefill("--dtype", "float16"),
        "page_size 8 against 16": cluster.decode("--page-size", 8),
        "config": cluster.decode(model=tiny("mistral").folder),
    }
    for worker in others.values():
        worker.find("ready")
    gateway = cluster.gateway()  # it meets them all at once, and follows the eldest
    for difference, worker in others.items():
        gateway.find(f"refused {worker.id}: it runs another model: {difference}")
        worker.find(f"refuses this worker.*{difference}")
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.urlopen(f"{worker.url}/ready")
    gateway.wait_to_see(good)
    assert tokens_of(gateway.complete(prompt(100), 5)) == llama.greedy(prompt(100), 5)
    assert gateway.call("/v1/completions", {"prompt": prompt(1000)})[0] == 400

    # With none of the first kind left, the next eldest takes over.
    for worker in (good, *list(others.values())[:2]):
        worker.stop()
    gateway.wait_to_see(others["page_size 8 against 16"])
    replies = [gateway.complete(prompt(30), 5) for _ in range(2)]
    assert (tokens_of(replies[1]), cached_tokens(replies[1])) == (llama.greedy(prompt(30), 5), 24)


def test_late_frames_of_a_cancelled_request_do_not_touch_its_successor(cluster, llama):
    gateway, prefill = cluster.gateway(), cluster.prefill(fault="withholds")
    tiny_pool = ("--max-total-tokens", 320, "--local-prefill-tokens", 200)
    decode = cluster.decode(*tiny_pool, fault="dawdles")
    gateway.wait_to_see(prefill, decode)
    body = json.dumps({"prompt": prompt(300), "stream": True}).encode()
    with urllib.request.urlopen(f"{gateway.url}/v1/completions", body):
        prefill.find("withheld a frame")

    stream = gateway.stream(prompt(190), 130)
    events = [next(stream)]
    assert decode.metrics()["kvrelay_transfer_bytes_total", "received"] == 0
    prefill.send_signal(signal.SIGUSR1)
    assert streamed_tokens([*events, *stream]) == llama.greedy(prompt(190), 130)
    assert decode.metrics()["kvrelay_transfer_bytes_total", "received"] > 0
    gateway.wait_until_idle()


def test_a_panic_in_the_engine_ends_its_worker_at_once(cluster):
    gateway, decode = cluster.gateway(), cluster.decode(fault="panics")
    gateway.wait_to_see(decode)
    with urllib.request.urlopen(
        f"{gateway.url}/v1/completions", json.dumps({"prompt": MARK, "stream": True}).encode()
    ):
        assert decode.wait() == 1
    assert "raised PanicException" in decode.log
    cluster.services.remove(decode)  # its traceback is expected

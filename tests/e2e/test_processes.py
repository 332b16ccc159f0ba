"""Processes that start, die and stop."""

import json
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest

from tests.support.models import prompt
from tests.support.server import (
    KVRELAY,
    Server,
    cached_tokens,
    is_running,
    read_metrics,
    streamed_tokens,
    tokens_of,
    wait_for,
)

SAMPLED = {"temperature": 1, "seed": 11, "frequency_penalty": 0.1}


def wait_until_whole(server, without_pid=None):
    def is_whole():
        workers = server.workers()
        return [each["state"] for each in workers if each["pid"] != without_pid] == ["ready"] * 2

    wait_for(is_whole, "both workers")


def outbox_share(server):
    """Of the KV that decode workers have received."""
    metrics = [read_metrics(each["metrics_url"]) for each in server.workers("decode")]
    received = sum(each["kvrelay_transfer_bytes_total", "received"] for each in metrics)
    return sum(each["kvrelay_outbox_bytes_total"] for each in metrics) / received


@pytest.fixture(scope="module")
def server(llama):
    flags = "--api-key one --api-key two --transfer-timeout-seconds 1 --max-step-tokens 16"
    flags += " --hang-timeout-seconds 10"
    with Server(llama.folder, *flags.split(), key="one") as server:
        yield server


def test_each_role_is_a_process_and_start_up_ends_on_a_curl_line(server):
    children = server.children()
    assert sorted(children) == ["decode-0", "gateway", "prefill-0"]
    assert [(each["role"], each["pid"]) for each in server.workers()] == [
        (role, children[f"{role}-0"].pid) for role in ("decode", "prefill")
    ]
    assert "loading weights" in server.log
    curl = next(line for line in server.log.splitlines() if line.startswith("curl "))
    reply = json.loads(subprocess.check_output(["sh", "-c", f"API_KEY=two; {curl} --silent"]))
    assert reply["choices"][0]["message"]["role"] == "assistant"


def test_only_workers_load_torch_and_they_map_one_copy_of_the_weights(server):
    def mapped(pid, name):
        """The inodes of the process's mappings whose paths have `name`."""
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if name in line}

    pids = {name: child.pid for name, child in server.children().items()}
    assert not mapped(pids["gateway"], "libtorch")
    assert not mapped(server.process.pid, "libtorch")
    workers = pids["prefill-0"], pids["decode-0"]
    assert all(mapped(pid, "libtorch") and not mapped(pid, "model.safetensors") for pid in workers)
    # The embedding, the head and each layer's gate and up are large enough to share.
    assert len(set.intersection(*(mapped(pid, "memfd:kvrelay") for pid in workers))) >= 4


def test_keys_are_required_and_each_has_its_own_cache(server):
    for value in ("", "Bearer", "Bearer on", "Basic one", "Bearer \xe9"):
        assert server.call("/v1/models", headers={"Authorization": value})[0] == 401
    assert [server.call(path, headers={})[0] for path in ("/health", "/ready")] == [200, 200]

    body = {"prompt": prompt(40, "keys"), "max_tokens": 1, "cache_salt": "same"}
    replies = [
        server.call("/v1/completions", body, {"Authorization": f"Bearer {key}"})[1]
        for key in ("one", "one", "two")
    ]
    assert list(map(cached_tokens, replies)) == [0, 32, 0]


@pytest.mark.slow
def test_a_stream_survives_its_decode_worker(server):
    expected = tokens_of(server.complete(prompt(200), 1500, **SAMPLED))
    stream = server.stream(prompt(200), 1500, **SAMPLED)
    events = list(islice(stream, 20))
    server.children()["decode-0"].kill()
    wait_for(lambda: server.call("/ready")[0] == 503, "/ready to fail")
    events += stream
    assert streamed_tokens(events) == expected
    assert events[-1]["stats"]["resumes"] == 1
    assert server.call("/ready")[0] == 200


@pytest.mark.parametrize("signum", [signal.SIGSTOP, signal.SIGKILL])
def test_a_request_survives_its_prefill_worker(server, llama, signum):
    tokens, prefill = prompt(1900, signum), server.children()["prefill-0"]
    prefill.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.complete, tokens, 4)
        if signum == signal.SIGKILL:
            wait_for(lambda: server.workers("decode")[0]["running"], "the fetch to start")
            prefill.kill()
    if signum == signal.SIGSTOP:
        prefill.send_signal(signal.SIGCONT)
    assert tokens_of(reply.result()) == llama.greedy(tokens, 4)
    assert reply.result()["stats"]["prefill_worker"] is None
    wait_until_whole(server, without_pid=prefill.pid if signum == signal.SIGKILL else None)
    server.wait_until_idle()
    assert server.complete(prompt(300, signum), 1)["stats"]["transferred_tokens"] == 288
    assert outbox_share(server) == 1


@pytest.mark.slow
def test_a_frozen_worker_is_replaced(server):
    frozen = server.children()["prefill-0"]
    frozen.send_signal(signal.SIGSTOP)
    wait_for(lambda: not is_running(frozen), "the launcher to end it")
    assert "prefill-0 has been frozen for 10 s" in server.log
    wait_until_whole(server, without_pid=frozen.pid)


def test_a_restarted_gateway_finds_the_workers_and_their_caches(server):
    server.complete(prompt(100, "kept"), 1)
    stream = server.stream(prompt(5), 2000)
    next(stream)
    server.children()["gateway"].kill()
    wait_for(lambda: "gateway was ended by SIGKILL" in server.log, "the restart")
    wait_until_whole(server)
    server.wait_until_idle()
    assert cached_tokens(server.complete(prompt(100, "kept"), 1)) == 96


def test_ctrl_c_lets_a_stream_finish_and_leaves_no_process(llama):
    with Server(llama.folder, "--prefill", 0) as server:
        children = server.children().values()
        stream = server.stream(prompt(5), 1500)
        first = next(stream)
        server.process.send_signal(signal.SIGINT)
        assert len(streamed_tokens([first, *stream])) == 1500
        assert server.process.wait(60) == 0
    assert not any(map(is_running, children))


def test_held_streams_fail_at_the_deadline_and_no_child_outlives_a_killed_launcher(llama):
    flags = "--resume-timeout-seconds 0.5 --decode 2 --kv-transfer frames"
    with Server(llama.folder, *flags.split()) as server:
        replies = server.complete_together([prompt(300, seed) for seed in range(4)], 200)
        assert len({reply["stats"]["decode_worker"] for reply in replies}) == 2
        assert outbox_share(server) == 0

        children, stream = server.children(), server.stream(prompt(5), 2000)
        next(stream)
        server.process.send_signal(signal.SIGSTOP)  # so that nothing is restarted
        for name in ("decode-0", "decode-1"):
            children[name].kill()
        *_, last = stream
        assert last["error"]["message"] == "no decode worker has been ready for 0.5 s"
        assert server.call("/v1/completions", {"prompt": "Hi"})[0] == 503

        server.process.kill()
        wait_for(lambda: not any(map(is_running, children.values())), "the children to exit")


def fails_with(*arguments):
    result = subprocess.run([*KVRELAY, "serve", *arguments], capture_output=True, text=True)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    return result.stderr


def test_a_port_in_use_is_reported_at_once(llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"cannot listen on 127.0.0.1:{port}" in fails_with(llama.folder, "--port", port)


@pytest.mark.slow
def test_a_worker_that_cannot_start_ends_the_command(llama, tmp_path):
    folder = Path(shutil.copytree(llama.folder, tmp_path / "model"))
    (folder / "model.safetensors").unlink()
    assert "model.safetensors is missing" in fails_with(str(folder), "--port", "0")

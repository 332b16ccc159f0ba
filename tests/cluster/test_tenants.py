"""One key does its worst, and another is still served. The gateway's limits are made small."""

import asyncio
import json
import re
import socket
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.cluster import Cluster
from tests.support.models import prompt
from tests.support.server import GREEDY, Client, streamed_tokens, tokens_of, wait_for

TEXT = "/v1/completions"
KEYS = "--api-key", "secret-of-ann", "--api-key", "secret-of-bob"
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 2000, "ignore_eos": True}
# llguidance takes longer over this than a check may.
SLOW_GRAMMAR = "start: " + " ".join(rf"/(?i)\p{{L}}{n}/" for n in range(12_000))


@pytest.fixture(scope="module")
def cluster(llama):
    with Cluster(llama.folder, MAX_RUNNING_REQUESTS=8) as cluster:
        cluster.workers = cluster.prefill(), cluster.decode()
        yield cluster


def start(cluster, *flags, **more):
    gateway = cluster.gateway(*KEYS, *flags, **more)
    gateway.headers = {"Authorization": "Bearer secret-of-ann"}
    gateway.wait_to_see(*cluster.workers)
    gateway.bob = Client()
    gateway.bob.url, gateway.bob.headers = gateway.url, {"Authorization": "Bearer secret-of-bob"}
    return gateway


@pytest.fixture(scope="module")
def shared_gateway(cluster):
    labels = "--api-key-label", "ann", "--api-key-label", "bob"
    return start(cluster, *labels, "--max-queued-requests", 100, fault="has_small_limits")


@pytest.fixture
def gateway(shared_gateway):
    yield shared_gateway
    shared_gateway.wait_until_idle()


def connect(gateway):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    client.settimeout(60)
    client.connect(("127.0.0.1", urlsplit(gateway.url).port))
    return client


@contextmanager
def posting(gateway, body, path=TEXT, declared=None):
    """Sends a request as Ann, and reads nothing."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret-of-ann\r\n"
    with connect(gateway) as client:
        client.sendall(f"{head}Content-Length: {declared or len(data)}\r\n\r\n".encode() + data)
        yield client


def wait_for_waiting(gateway, count):
    wait_for(lambda: gateway.ok("/v1/cluster")["waiting"] >= count, "the queue")


def test_a_flood_takes_neither_the_slots_nor_the_queue_from_another_key(gateway, llama):
    with posting(gateway, ENDLESS | {"n": 128, "priority": -9}):
        wait_for_waiting(gateway, 100)
        assert gateway.call(TEXT, {"prompt": "Hi"})[0] == 429
        reply = gateway.bob.complete(prompt(100), 4)
        assert tokens_of(reply) == llama.greedy(prompt(100), 4)
        assert gateway.ok("/v1/cluster")["waiting"] >= 100
    assert gateway.metrics()["kvrelay_preemptions_total"] >= 1


def test_a_flood_through_another_gateway_makes_way_too(cluster, gateway):
    other = start(cluster)
    with posting(gateway, ENDLESS | {"n": 64}):
        wait_for_waiting(gateway, 50)
        # Until the flood has reached the worker, Bob could take a free slot and preempt nobody.
        wait_for(lambda: gateway.workers("decode")[0]["running"] == 8, "a full worker")
        before = gateway.metrics()["kvrelay_preemptions_total"]
        other.bob.complete("Hi", 1)
        assert gateway.metrics()["kvrelay_preemptions_total"] > before
    other.kill()


def test_preempted_streams_keep_their_tokens(gateway):
    body = {"n": 8, "temperature": 1, "seed": 3, "repetition_penalty": 1.2, "cache_salt": "x"}
    alone = gateway.complete(prompt(40), 200, **body)
    events = gateway.stream(prompt(40), 200, **body)
    seen = [next(events) for _ in range(30)]
    with ThreadPoolExecutor(1) as pool:
        rest = pool.submit(list, events)
        gateway.bob.complete(prompt(20), 5, n=4)
        seen += rest.result()
    assert seen[-1]["stats"]["preemptions"] == 4
    for index in range(8):
        own = [each for each in seen if each["choices"][0]["index"] == index]
        assert streamed_tokens(own) == tokens_of(alone, index)


def test_without_fair_shares_all_keys_have_one_queue(cluster):
    gateway = start(cluster, "--no-fair-shares", "--max-queued-requests", 100)
    with posting(gateway, ENDLESS | {"n": 128}):
        wait_for_waiting(gateway, 100)
        assert gateway.bob.call(TEXT, {"prompt": "Hi"})[0] == 429
    gateway.kill()


def test_equal_prompts_draw_apart_unless_a_seed_is_given(gateway):
    def outputs(**fields):
        reply = gateway.complete([prompt(5)] * 4, 16, temperature=1, **fields)
        return {tuple(tokens_of(reply, index)) for index in range(4)}

    assert (len(outputs()), len(outputs(seed=1))) == (4, 1)


def test_silent_connections_make_way_and_meet_a_deadline(gateway):
    with ExitStack() as stack:
        silent = [stack.enter_context(connect(gateway)) for _ in range(300)]
        silent[-1].sendall(b"POST /v1/completions HTTP/1.1\r\nHost:")
        assert tokens_of(gateway.bob.complete("Hi", 1))
        for client in silent[:-1]:
            assert client.recv(1) == b""
        assert silent[-1].recv(1) == b""
    assert gateway.log.count("closing idle ones") == 1


def test_unfinished_uploads_are_bounded_and_hold_up_no_other_key(gateway):
    with ExitStack() as stack:
        *_, last = [
            stack.enter_context(posting(gateway, b"{", declared=8_000_000)) for _ in range(40)
        ]
        assert last.recv(12) == b"HTTP/1.1 429"
        assert gateway.ok("/tokenize", {"prompt": "word " * 30_000})["count"] > 30_000
        assert gateway.bob.ok("/tokenize", {"prompt": "word " * 60_000})["count"] > 60_000


def test_a_stream_that_is_never_read_is_cut_off_at_the_total(gateway):
    with posting(gateway, ENDLESS | {"n": 64, "stream": True, "logprobs": 20}):
        gateway.find("status=200 key=ann .* outcome=failed .* error=queue_full")


def test_a_reader_that_stalls_meets_a_deadline(gateway):
    with posting(gateway, ENDLESS | {"n": 63, "stream": True}):
        gateway.find("status=200 key=ann .* choices=63 ")


def test_replies_and_prompts_have_totals_too(gateway):
    status, reply = gateway.call(TEXT, ENDLESS | {"n": 8, "logprobs": 20})
    assert (status, "replies that are not streamed" in reply["error"]["message"]) == (429, True)
    status, reply = gateway.call(TEXT, {"prompt": [prompt(2000)] * 100})
    assert (status, "bytes of prompts" in reply["error"]["message"]) == (429, True)


def test_a_long_generate_stream_grows_with_its_length_and_not_the_square(gateway):
    body = {"input_ids": [5], "stream": True, "return_logprob": True, "top_logprobs_num": 20}
    body["sampling_params"] = {"max_new_tokens": 600, "ignore_eos": True, "temperature": 0}
    events = list(gateway.events("/generate", body))
    assert sum(len(json.dumps(each)) for each in events) < 600 * 12_000
    whole = gateway.ok("/generate", body | {"stream": False})
    for name in ("output_token_logprobs", "output_top_logprobs"):
        assert events[-1]["meta_info"][name] == whole["meta_info"][name]
    assert len(whole["output_ids"]) == 600


async def test_grammars_whose_clients_have_left_are_not_checked(cluster):
    gateway = start(cluster)

    def checks():
        return sum(len(helper.children()) for helper in psutil.Process(gateway.pid).children())

    async with gateway.session() as session:
        bodies = [{"prompt": "Hi", "grammar": f'{SLOW_GRAMMAR} "{n}"'} for n in range(32)]
        posts = [asyncio.create_task(session.post(TEXT, json=each).__aenter__()) for each in bodies]
        await asyncio.to_thread(wait_for, lambda: checks() == 4, "the checks", 30)
        for post in posts:
            post.cancel()
    gateway.find("status=499")
    assert gateway.ok(TEXT, {"prompt": "Hi", "regex": "ab"})["choices"][0]["text"] == "ab"
    wait_for(lambda: checks() == 0, "their processes to end", timeout=2)  # a check may take 3 s
    gateway.kill()


def test_every_request_has_a_line_with_no_prompt_or_key_in_it(gateway):
    def line_of(body, **headers):
        data, since = json.dumps(body).encode(), len(gateway.log)
        request = urllib.request.Request(gateway.url + TEXT, data, gateway.bob.headers | headers)
        try:
            response = urllib.request.urlopen(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            response.read()
        (line,) = wait_for(lambda: gateway.log[since:].splitlines(), "its line")
        return response.headers["X-Request-Id"], line

    id, line = line_of({"prompt": "A private matter " * 9, "max_tokens": 2} | GREEDY)
    assert re.match(rf"{time.strftime('%Y')}-\d\d-\d\dT\S+ INFO +gateway +{id}: ", line)
    assert "route=/v1/completions status=200 key=bob" in line
    for field in [
        "queue_ms",
        "prefill_ms",
        "decode_ms",
        "cached_tokens",
        "prefill_worker",
        "decode_worker",
    ]:
        assert f" {field}=" in line

    odd = 'a "b" status=200 \t%s'
    echoed, line = line_of({"prompt": "x", "model": "private"}, **{"X-Request-Id": odd})
    assert echoed == odd.replace("\t", "?")
    assert f"status=404 key=bob client_request_id={json.dumps(echoed)}" in line
    assert "status=401 total_ms" in line_of({}, Authorization="Bearer secret-of-eve")[1]
    with connect(gateway) as client:
        client.sendall(b"POST / HTTP/1.1\r\nAuthorization : Bearer secret-of-ann\r\n\r\n")
        assert client.recv(12).endswith(b" 400")
    gateway.find("route=other status=400")
    assert not re.search("secret-of|private", gateway.log)
    assert gateway.metrics()["kvrelay_http_requests_total", TEXT, "401"] == 1

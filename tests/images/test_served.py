"""Images through real processes: every route, the language, and SGLang's own client."""

import base64
import json
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from unittest.mock import patch

import openai
import pytest
from PIL import Image, ImageDraw

import kvrelay
from kvrelay_gateway.input.images.sources import BadImage, ImageSources
from kvrelay_gateway.limits import MAX_BODY_BYTES
from tests.support.cluster import Cluster
from tests.support.images import SMOL_VLM, ImageOracle, chat_body, data_url, picture, saved
from tests.support.server import (
    GREEDY,
    Server,
    cached_tokens,
    read_metrics,
    streamed_tokens,
    tokens_of,
)
from tests.support.tools import package

CHAT = "/v1/chat/completions"
A, B = picture(1), picture(2)
INTRO = "The quick brown fox jumps over the lazy dog. A relay hands the baton to the next runner."
MAX_BYTES = 7 * 2**20
SAMPLING = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 6}


class Host(ThreadingHTTPServer):
    """Serves A, and misbehaves on request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.paths, self.is_stalling, self.go_on = [], threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def server_close(self):
        self.go_on.set()
        self.shutdown()
        super().server_close()

    def handle_error(self, *_):
        """The gateway hangs up on it."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response({"/moved": 302, "/missing": 404}.get(self.path, 200))
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        while self.path == "/endless":
            self.wfile.write(bytes(2**16))
        if self.path == "/stalls":
            self.server.is_stalling.set()
            self.server.go_on.wait()
        self.wfile.write(saved(A))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with Host() as host:
        yield host


@pytest.fixture(scope="module")
def cluster(idefics):
    with Cluster(idefics.folder) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def gateway(cluster, host):
    limits = "--max-images", 3, "--max-image-bytes", MAX_BYTES, "--max-image-pixels", 10**5
    gateway = cluster.gateway("--allowed-image-host", host.url.removeprefix("http://"), *limits)
    gateway.wait_to_see(cluster.prefill(), cluster.decode(fault="dawdles"))
    return gateway


def tiles_run(gateway):
    metrics = (read_metrics(each["metrics_url"]) for each in gateway.workers())
    return sum(each["kvrelay_image_tiles_total"] for each in metrics)


def refusal(gateway, path, body):
    status, reply = gateway.call(path, body)
    assert status == 400, reply
    return reply["error"]["message"]


def test_the_same_text_with_images_a_b_a(gateway, idefics):
    turns = [[INTRO, each, "What is it?"] for each in (A, B, A)]
    replies, prompts = [gateway.ok(CHAT, chat_body(x)) for x in turns], [*map(idefics.chat, turns)]
    assert [*map(tokens_of, replies)] == [idefics.greedy(shown, 8) for shown in prompts]
    assert tokens_of(replies[0]) != tokens_of(replies[1])
    start, length = prompts[0].images[0][0].start, len(prompts[0].tokens)
    assert [*map(cached_tokens, replies)] == [0, start // 16 * 16, (length - 1) // 16 * 16]
    assert replies[0]["usage"]["prompt_tokens"] == length
    assert replies[0]["stats"]["transferred_tokens"] > start

    before, second = tiles_run(gateway), [INTRO, A, "Why?"]
    assert tokens_of(gateway.ok(CHAT, chat_body(second))) == idefics.greedy(idefics.chat(second), 8)
    assert tiles_run(gateway) == before == 10
    assert cached_tokens(gateway.ok(CHAT, chat_body(second, cache_salt="mine"))) == 0
    assert tiles_run(gateway) == 15


def test_openais_client_with_turns_choices_and_a_stream(gateway, idefics):
    turns = [A, "and", picture(3, (30, 90))], ["Two."], [B]
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused")
    chunks = client.chat.completions.create(
        model=idefics.folder,
        messages=chat_body(*turns)["messages"],
        n=3,
        max_tokens=8,
        stream=True,
        extra_body=GREEDY,
    )
    tokens = [[], [], []]
    for choice in (each for chunk in chunks for each in chunk.choices):
        tokens[choice.index] += choice.token_ids
    assert tokens == [idefics.greedy(idefics.chat(*turns), 8)] * 3


def test_tokenize_and_text_that_spells_an_image(gateway, idefics):
    def tokenize(*turn, **fields):
        return gateway.ok("/tokenize", {"messages": chat_body(turn)["messages"]} | fields)["tokens"]

    assert tokenize("See", A) == idefics.chat(["See", A]).tokens
    assert tokenize("<image>", A).count(idefics.image_token) == 125
    assert idefics.image_token not in tokenize("<image>")
    assert tokenize("See", A, continue_final_message=True).count(idefics.image_token) == 125
    plain = gateway.ok("/tokenize", {"messages": [{"role": "user", "content": "Hi"}]})["tokens"]
    assert plain == tokenize("Hi") != tokenize("")
    assert len(tokens_of(gateway.complete("<image><image>", 3))) == 3

    low = chat_body([A])
    low["messages"][0]["content"][0]["image_url"]["detail"] = "low"
    assert gateway.ok("/tokenize", low)["tokens"].count(idefics.image_token) == 25
    assert len(tokens_of(gateway.ok(CHAT, low))) == 8


def test_images_go_with_tools_and_schemas(gateway):
    tool = {"type": "function", "function": {"name": "f"}}
    reply = gateway.ok(CHAT, chat_body([A], tools=[tool], tool_choice=tool, max_tokens=60))
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "f"
    reply = gateway.ok(CHAT, chat_body([A], json_schema={"type": "boolean"}))
    assert json.loads(reply["choices"][0]["message"]["content"]) in (True, False)


def test_image_data_for_one_prompt_and_for_batches(gateway, idefics):
    def generate(**fields):
        replies = gateway.ok("/generate", fields | {"sampling_params": SAMPLING})
        return [x["output_ids"] for x in (replies if isinstance(replies, list) else [replies])]

    def expected(text, *pictures):
        return idefics.greedy(idefics.show(text, *pictures), 6)

    a, b, one, two = base64.b64encode(saved(A)).decode(), data_url(B), "<image>?", "<image>,<image>"
    assert generate(text=one, image_data=a) == [expected(one, A)]
    assert generate(text=two, image_data=[a, {"url": b}]) == [expected(two, A, B)]
    ids = idefics.processor.tokenizer.encode(one)
    assert generate(input_ids=[ids, ids], image_data=b) == [expected(one, B)] * 2
    batch = generate(text=[two, "Hi", one], image_data=[[b, a], None, a])
    assert batch == [expected(two, B, A), *generate(text="Hi", image_data=[]), expected(one, A)]
    for fields, reason in [
        ({"text": "Hi", "image_data": a}, "1 image(s), and the prompt has 0"),
        ({"text": two, "image_data": a}, "1 image(s), and the prompt has 2"),
        ({"text": [one, one], "image_data": [a]}, "1 entries for 2 prompts"),
        ({"messages": chat_body([A])["messages"], "image_data": a}, "cannot go with messages"),
        ({"text": one, "image_data": 5}, "Expected"),
    ]:
        message = refusal(gateway, "/generate", fields)
        assert message.startswith("image_data: ") and reason in message


def test_urls_are_fetched_only_from_allowed_hosts(gateway, host, tmp_path):
    def with_url(url):
        return chat_body([{"type": "image_url", "image_url": {"url": url}}])

    expected = tokens_of(gateway.ok(CHAT, chat_body([A])))
    assert tokens_of(gateway.ok(CHAT, with_url(f"{host.url}/a.png"))) == expected
    (path := tmp_path / "a.png").write_bytes(saved(A))
    with Host() as other:
        for url, reason in [
            (f"{other.url}/a.png", "--allowed-image-host"),
            (f"http://localhost:{host.server_port}/a.png", "--allowed-image-host"),
            (f"{host.url}@127.0.0.1:{other.server_port}/a.png", "--allowed-image-host"),
            (path.as_uri(), "own files are never read"),
            (str(path), "own files are never read"),
            ("http://[", "not valid"),
            (f"{host.url}/moved", "302, and no redirect is followed"),
            (f"{host.url}/missing", "404"),
            (f"{host.url}/endless", "--max-image-bytes"),
        ]:
            assert reason in refusal(gateway, CHAT, with_url(url))
        with pytest.raises(BadImage, match="--allowed-image-host"):
            ImageSources((), MAX_BYTES).read(f"{other.url}/a.png", 0)
        assert other.paths == []
    assert host.paths == ["/a.png", "/moved", "/missing", "/endless"]


def test_a_slow_host_holds_up_nobody_and_is_given_up_on(gateway, host):
    url = f"{host.url}/stalls"
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(
            gateway.ok, CHAT, chat_body([{"type": "image_url", "image_url": url}])
        )
        assert host.is_stalling.wait(60)
        beside = gateway.ok(CHAT, chat_body([A]))
        assert len(tokens_of(gateway.complete("Hi", 2))) == 2
        with pytest.raises(BadImage, match="within 10 s"):
            ImageSources(["127.0.0.1"], MAX_BYTES).read(url, time.monotonic() + 0.2)
        assert not slow.done()
        host.go_on.set()
        assert tokens_of(slow.result()) == tokens_of(beside)


def test_limits(gateway):
    def padded(size):
        return {"type": "image_url", "image_url": data_url(saved(A).ljust(size, b"\0"))}

    for turn, reason in [
        ([A] * 4, "--max-images"),
        ([A, picture(size=(400, 251))], "image 2 is 400 by 251"),
        ([padded(MAX_BYTES + 1)], "--max-image-bytes"),
        ([A, B, "~" * 800], "do not fit the context"),
        ([{"type": "image_url", "image_url": "data:,"}], "is not base64"),
        ([{"type": "image_url"}], "needs the field image_url"),
        ([{"type": "input_audio"}], "and not 'input_audio'"),
    ]:
        assert reason in refusal(gateway, CHAT, chat_body(turn))
    assert len(padded(MAX_BYTES)["image_url"]) > MAX_BODY_BYTES
    assert len(tokens_of(gateway.ok(CHAT, chat_body([padded(MAX_BYTES)])))) == 8
    assert gateway.call(CHAT, chat_body([A, "a" * MAX_BODY_BYTES]))[0] == 413
    assert gateway.call("/detokenize", b'{"tokens": [' + b"1," * 2**23 + b"1]}")[0] == 413


def test_the_languages_image(gateway, idefics, tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(A))

    @kvrelay.function
    def ask(s, source):
        s += kvrelay.user("See " + kvrelay.image(source) + "<image>?")
        s += kvrelay.assistant(kvrelay.gen("answer", 8, temperature=0, ignore_eos=True))

    body = chat_body(["See ", A, "<image>?"])
    expected = gateway.ok(CHAT, body)["choices"][0]["message"]["content"]
    ours = kvrelay.RuntimeEndpoint(gateway.url)
    for backend in (ours, kvrelay.OpenAI(idefics.folder, base_url=f"{gateway.url}/v1")):
        for source in (path, str(path), saved(A), A, A.convert("CMYK"), data_url(A)):
            assert ask.run(source, backend=backend)["answer"] == expected
    assert ask.run(path, backend=ours).messages()[0] == body["messages"][0]
    for source, error in [(tmp_path / "none.png", FileNotFoundError), (b"text", ValueError)]:
        with pytest.raises(error):
            kvrelay.image(source)

    @kvrelay.function
    def raw(s):
        forks = s.fork(2)
        forks += [kvrelay.image(A) + ",", kvrelay.image(B)]
        forks.join("concate_and_append")
        s += kvrelay.gen("answer", 6, temperature=0, ignore_eos=True)

    tokens = idefics.greedy(idefics.show("<image>,<image>", A, B), 6)
    assert raw.run(backend=ours)["answer"] == idefics.processor.decode(
        tokens, skip_special_tokens=True
    )
    completions = kvrelay.OpenAI(idefics.folder, False, base_url=f"{gateway.url}/v1")
    with pytest.raises(kvrelay.UnsupportedError, match="image needs a chat model"):
        raw.run(backend=completions).sync()


def test_select_about_an_image_in_our_client_and_in_sglangs(gateway, idefics, tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(A))
    with patch.dict(os.environ):  # its import redirects other libraries' caches
        sgl = package("sglang")
    lead, choices = "<image>It is:", ["~dog", "~fox", "~relay"]
    start = len(idefics.show(lead, A).tokens)
    scores = [idefics.prompt_logprobs(idefics.show(lead + each, A)) for each in choices]

    def program(s, language):
        s += language.image(str(path)) + "It is:" + language.select("kind", choices)
        s += language.gen("rest", max_tokens=4, temperature=0, ignore_eos=True)

    for language, first in [(kvrelay, start), (sgl, start - 2)]:  # which scores from further back
        backend = language.RuntimeEndpoint(gateway.url, chat_template_name="chatml")
        state = language.function(program).run(language=language, backend=backend)
        means = [statistics.mean(each[first - 1 :]) for each in scores]
        scored = state.get_meta_info("kind")["normalized_prompt_logprobs"]
        assert scored == pytest.approx(means, abs=1e-3)
        assert state["kind"] == choices[means.index(max(means))]
        rest = idefics.greedy(idefics.show(lead + state["kind"], A), 4)
        assert state["rest"] == idefics.processor.decode(rest, skip_special_tokens=True)


def test_a_stream_resumes_when_its_workers_die(cluster, gateway, idefics):
    """It takes the module's workers with it, and leaves a decode worker alone."""
    stream = gateway.events(CHAT, chat_body([B, "Go on."], max_tokens=150))
    events = list(islice(stream, 5))
    for worker in cluster.services[1:]:
        worker.kill()
    cluster.decode()
    events += stream
    assert streamed_tokens(events) == idefics.greedy(idefics.chat([B, "Go on."]), 150)
    assert events[-1]["stats"]["resumes"] == 1


@pytest.mark.slow
def test_tensor_parallel_workers(idefics):
    with Server(idefics.folder, "--tp-size", 2, "--local-prefill-tokens", 0) as server:
        for turn in ([INTRO, A, "What?"], [INTRO, A, "Why?"], [B]):
            assert tokens_of(server.ok(CHAT, chat_body(turn))) == idefics.greedy(
                idefics.chat(turn), 8
            )
        assert tiles_run(server) == 10


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_smolvlm_equals_transformers_and_a_second_question_skips_the_tower():
    scene = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(scene).ellipse((40, 30, 180, 170), "red")
    ImageDraw.Draw(scene).text((260, 50), "RELAY 42", "black", font_size=96)
    oracle = ImageOracle(SMOL_VLM)
    with Server(SMOL_VLM) as server:
        for question, answer in [
            ("What does the text say?", "42"),
            ("What colour is the circle?", "red"),
        ]:
            reply, shown = (
                server.ok(CHAT, chat_body([scene, question])),
                oracle.chat([scene, question]),
            )
            assert tokens_of(reply) == oracle.greedy(shown, 8)
            assert answer in reply["choices"][0]["message"]["content"].lower()
            assert tiles_run(server) == len(shown.images[0]) == 5
        assert cached_tokens(reply) > shown.images[0][-1].end - 16


def test_responses_and_messages_read_an_image_as_chat_does(gateway):
    url, common = data_url(A), {"temperature": 0, "cache_salt": "three APIs"}

    def turn(*parts):
        return [{"role": "user", "content": list(parts)}]

    text = {"type": "text", "text": INTRO}
    chat = turn({"type": "image_url", "image_url": {"url": url}}, text)
    expected = gateway.ok(CHAT, common | {"messages": chat, "max_tokens": 1})["usage"]
    cached = (expected["prompt_tokens"] - 1) // 16 * 16

    items = turn({"type": "input_image", "image_url": url}, text | {"type": "input_text"})
    usage = gateway.ok("/v1/responses", common | {"input": items, "max_output_tokens": 1})["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == cached
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    blocks = turn({"type": "image", "source": source}, text)
    usage = gateway.ok("/v1/messages", common | {"messages": blocks, "max_tokens": 1})["usage"]
    assert usage["cache_read_input_tokens"] == cached

"""Adapters on a real server: named, loaded, replaced and unloaded, on two ranks."""

import shutil

import pytest

from tests.support.adapters import TinyAdapter
from tests.support.models import prompt
from tests.support.server import Server, cached_tokens, streamed_tokens, tokens_of, wait_for

TOKENS, COUNT = prompt(70), 8
TENANT = {"Authorization": "Bearer tenant"}


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [TinyAdapter(llama, root / name, seed) for seed, name in enumerate("abc")]


@pytest.fixture(scope="module")
def server(llama, adapters):
    given, root = f"given={adapters[0].folder}", adapters[0].folder.parent
    flags = "--enable-lora", "--lora-modules", given, "--lora-dir", root, "--max-loras", 2
    flags += "--tp", 2, "--local-prefill-tokens", 0, "--api-key", "operator", "tenant"
    with Server(llama.folder, *flags, key="operator") as server:
        yield server


def load(server, name, path, **more):
    return server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path} | more)


def test_an_adapter_is_a_model(server, llama, adapters):
    cards = {each["id"]: each["parent"] for each in server.ok("/v1/models")["data"]}
    assert cards == {llama.folder: None, "given": llama.folder}
    assert tokens_of(server.complete(TOKENS, COUNT)) == llama.greedy(TOKENS, COUNT)
    cold, warm = (server.complete(TOKENS, COUNT, model="given") for _ in range(2))
    assert tokens_of(cold) == tokens_of(warm) == adapters[0].greedy(TOKENS, COUNT)
    assert (cold["model"], cached_tokens(cold), cached_tokens(warm)) == ("given", 0, 64)
    assert cold["stats"]["transferred_tokens"] == 64

    params = {"max_new_tokens": COUNT, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": TOKENS, "sampling_params": params, "lora_path": "given"}
    assert server.ok("/generate", body)["output_ids"] == tokens_of(cold)


def test_replacing_one_under_the_same_name_and_path_reuses_no_page(server, adapters):
    folder = shutil.copytree(adapters[1].folder, adapters[1].folder.parent / "live")
    assert load(server, "live", "live")[0] == 200
    assert tokens_of(server.complete(TOKENS, COUNT, model="live")) == adapters[1].greedy(
        TOKENS, COUNT
    )

    shutil.copytree(adapters[2].folder, folder, dirs_exist_ok=True)
    assert "is in use" in load(server, "live", "live")[1]["error"]["message"]
    assert load(server, "live", str(folder), load_inplace=True)[0] == 200
    reply = server.complete(TOKENS, COUNT, model="live")
    assert (tokens_of(reply), cached_tokens(reply)) == (adapters[2].greedy(TOKENS, COUNT), 0)

    server.ok("/v1/unload_lora_adapter", {"lora_name": "live"})
    assert server.call("/v1/completions", {"prompt": "a", "model": "live"})[0] == 404
    assert server.call("/v1/unload_lora_adapter", {"lora_name": "live"})[0] == 404


def test_a_load_is_refused_with_its_cause(server, llama, adapters):
    wide = TinyAdapter(llama, adapters[0].folder.parent / "wide", r=17).folder
    for path, cause in (wide.name, "--max-lora-rank 16"), ("..", "under --lora-dir"):
        status, reply = load(server, "bad", path)
        assert status == 400 and cause in reply["error"]["message"]
    assert load(server, "a\nb", "a")[0] == 400
    assert server.call("/v1/models/bad")[0] == 404
    for verb in ("load", "unload"):
        body = {"lora_name": "given", "lora_path": "b", "load_inplace": True}
        assert server.call(f"/v1/{verb}_lora_adapter", body, TENANT)[0] == 403


def test_a_stream_resumes_on_a_worker_that_started_after_the_load(server, adapters):
    assert load(server, "late", "b")[0] == 200
    events = server.stream(prompt(20), 400, model="late")
    first = next(events)
    server.children()["decode-0"].kill()
    rest = list(events)
    assert streamed_tokens([first, *rest])[:100] == adapters[1].greedy(prompt(20), 100)
    assert rest[-1]["stats"]["resumes"] == 1
    wait_for(lambda: server.call("/ready")[0] == 200, "the new worker")
    assert streamed_tokens([first, *rest]) == tokens_of(
        server.complete(prompt(20), 400, model="late")
    )

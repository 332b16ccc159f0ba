"""What a real gateway tells the page."""

import json
import urllib.request

import pytest

from tests.support.models import prompt
from tests.support.server import GREEDY, tokens_of, wait_for


def outline(node):
    return [(each["tokens"], each["requests"], outline(each)) for each in node["children"]]


def wait_for_tree(gateway, expected, key=None):
    headers = key and {"Authorization": f"Bearer {key}"}

    def tree():
        root = gateway.call("/v1/dashboard", headers=headers)[1]["tree"]
        return outline(root) == expected and root

    return wait_for(tree, f"the tree {expected}", timeout=30)


def test_the_tree_follows_the_workers_caches_and_the_history_counts_tokens(start_gateway):
    gateway, shared = start_gateway(), prompt(64)
    reply = gateway.complete(shared + prompt(33), 32)
    gateway.complete(shared + prompt(17), 1)
    gateway.wait_for_index()
    root = wait_for_tree(gateway, [(64, 2, [(16, 1, []), (64, 1, [])])])
    holders = root["children"][0]["children"][1]["holders"]
    assert {each["role"]: each["tokens"] for each in holders} == {"prefill": 32, "decode": 64}
    assert {each["id"] for each in holders} == {each["id"] for each in gateway.workers()}

    def totals():
        history = gateway.ok("/v1/dashboard")["history"]
        fields = "prompt_tokens", "hit_tokens", "output_tokens"
        return [sum(sample.get(field, 0) for sample in history) for field in fields]

    wait_for(lambda: totals() == [97 + 81, 64, len(tokens_of(reply)) + 1], "a sample", timeout=30)
    gateway.ok("/flush_cache", {})
    wait_for_tree(gateway, [])


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_key_sees_only_the_tree_that_it_could_hit(start_gateway, is_shared):
    flags = ["--share-cache-between-keys"] * is_shared
    gateway = start_gateway(*flags, keys=["ann", "bob"])
    gateway.complete(prompt(65), 1)
    wait_for_tree(gateway, [(64, 1, [])], "ann")
    root = wait_for_tree(gateway, [(64, 1, [])] * is_shared, "bob")
    assert (root["requests"], root["hidden_children"]) == (is_shared, 0)

    assert gateway.call("/v1/dashboard", headers={})[0] == 401
    assert gateway.call("/dashboard/feed.py", headers={})[0] == 401
    assert gateway.call("/dashboard/..%2Ffeed.py")[0] == 404
    with urllib.request.urlopen(gateway.url) as page:
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]


def test_token_origins_spell_the_reply_and_agree_with_its_stats(start_gateway):
    gateway = start_gateway()
    body = {"prompt": "A relay", "max_tokens": 120, "return_token_origins": True} | GREEDY
    body |= {"regex": "(baton é€ [ab]){8}", "ignore_eos": False}
    whole = gateway.ok("/v1/completions", body)
    (choice,) = whole["choices"]
    origins = [each["origin"] for each in choice["token_origins"]]
    assert len(origins) == len(choice["token_ids"])
    assert "".join(each["text"] for each in choice["token_origins"]) == choice["text"]
    assert origins.count("forced") == whole["stats"]["forced_tokens"] > 0
    assert origins.count("drafted") == whole["stats"]["accepted_tokens"]
    assert "sampled" in origins

    chunks = [event["choices"][0] for event in gateway.events("/v1/completions", body)]
    streamed = [each for chunk in chunks for each in chunk["token_origins"]]
    assert streamed == choice["token_origins"]
    assert "token_origins" not in gateway.complete("A relay", 1)["choices"][0]
    assert "relay" not in json.dumps(gateway.ok("/v1/dashboard")["tree"])

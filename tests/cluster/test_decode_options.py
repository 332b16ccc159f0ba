"""Jump-forward, speculation and processors as an operator sets them up."""

import itertools
import json
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import jsonschema
import pytest

from kvrelay.processors import LogitsProcessor
from kvrelay_decode.processors import load_processors
from tests.support.models import prompt
from tests.support.schemas import PERSON, list_of
from tests.support.server import GREEDY, streamed_tokens, tokens_of

PEOPLE = list_of(PERSON, 6, 6)
SAMPLED = {"json_schema": PEOPLE, "temperature": 1, "seed": 4}


class Faulty(LogitsProcessor, frozen=True):
    def apply(self, logits, context):
        if len(context.output) == 3:
            raise KeyError(context.tokenizer.decode(list(context.prompt)))


@pytest.mark.slow
def test_one_schema_with_hand_off_jump_forward_and_speculation_each_on_and_off(cluster):
    gateway, prefill, outputs = cluster.gateway(), cluster.prefill(), []
    for hands_off, jumps, drafts in itertools.product([False, True], repeat=3):
        flags = ["--local-prefill-tokens", 0 if hands_off else 999]
        flags += ["--disable-jump-forward"] * (not jumps) + ["--speculative", "ngram"] * drafts
        gateway.wait_to_see(prefill, decode := cluster.decode(*flags))
        reply = gateway.complete(prompt(100), 900, **SAMPLED)
        jsonschema.validate(json.loads(reply["choices"][0]["text"]), PEOPLE)
        outputs.append(tokens_of(reply))
        used = [
            bool(reply["stats"][f"{each}_tokens"]) for each in ("transferred", "forced", "drafted")
        ]
        assert used == [hands_off, jumps, drafts]
        decode.kill()
    assert outputs == outputs[:1] * 8
    metrics = gateway.metrics()
    assert 0 < metrics["kvrelay_accepted_tokens_total"] <= metrics["kvrelay_drafted_tokens_total"]


def test_a_document_is_finished_by_another_worker(cluster):
    gateway, first = cluster.gateway(), cluster.decode(fault="dawdles")
    gateway.wait_to_see(first)
    expected = gateway.complete(prompt(9), 900, **SAMPLED)
    stream = gateway.stream(prompt(9), 900, **SAMPLED)
    events = list(islice(stream, 5))
    first.kill()
    cluster.decode("--disable-jump-forward")
    events += stream
    assert (streamed_tokens(events), events[-1]["stats"]["resumes"]) == (tokens_of(expected), 1)
    jsonschema.validate(json.loads("".join(each["choices"][0]["text"] for each in events)), PEOPLE)


def test_a_stream_keeps_the_token_gap_while_prefill_works(cluster, llama):
    gateway, prefill = cluster.gateway(), cluster.prefill(fault="withholds")
    gateway.wait_to_see(prefill, cluster.decode("--token-gap-ms", 200))
    with ThreadPoolExecutor(1) as pool:
        handed_off = pool.submit(gateway.complete, prompt(100), 3)
        prefill.find("withheld a frame")
        started = time.monotonic()
        assert tokens_of(gateway.complete(prompt(5), 4)) == llama.greedy(prompt(5), 4)
        assert time.monotonic() - started > 3 * 0.19
        prefill.send_signal(signal.SIGUSR1)
        assert tokens_of(handed_off.result()) == llama.greedy(prompt(100), 3)


def test_a_draft_model_is_used_and_a_stop_string_cuts_its_run(cluster, llama, tmp_path):
    # With fewer layers, the same weights are a cheaper model that is sometimes right.
    draft = Path(shutil.copytree(llama.folder, tmp_path / "draft")) / "config.json"
    draft.write_text(json.dumps(json.loads(draft.read_text()) | {"num_hidden_layers": 1}))
    gateway = cluster.gateway()
    gateway.wait_to_see(cluster.decode("--speculative", draft.parent, "--speculative-tokens", 3))
    assert tokens_of(gateway.complete(prompt(9), 50)) == llama.greedy(prompt(9), 50)

    (the,) = llama.tokenizer.encode(" the")
    reply = gateway.complete(
        prompt(9), 50, logit_bias={the: 100}, logprobs=0, temperature=100, seed=1
    )
    assert 0 < reply["stats"]["accepted_tokens"] <= reply["stats"]["drafted_tokens"]
    for count in range(20, 24):
        stop = llama.tokenizer.decode(tokens_of(reply)[count - 4 : count])
        cut = gateway.complete(
            prompt(9), 50, logit_bias={the: 100}, logprobs=0, temperature=100, seed=1, stop=stop
        )
        assert tokens_of(cut) == tokens_of(reply)[: cut["usage"]["completion_tokens"]]
        assert len(cut["choices"][0]["logprobs"]["tokens"]) == len(tokens_of(cut))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--speculative-tokens", 3], "--speculative-tokens needs --speculative"),
        (["--speculative", "not a model"], "--speculative takes ngram, mtp or a model"),
        (["--logits-processor", "x"], "--logits-processor"),
        (["--logits-processor", "x=no.such:Thing"], "cannot load logits processor x=no.such:Thing"),
        (["--logits-processor", "x=os:system"], "is no subclass"),
    ],
)
def test_a_bad_setting_stops_the_start(cluster, flags, message):
    worker = cluster.decode(*flags)
    assert worker.wait() == 2
    assert message in worker.log


def test_a_draft_model_with_another_tokenizer_stops_the_start(cluster, llama, tmp_path):
    draft = shutil.copytree(llama.folder, tmp_path / "draft")
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    pieces = [piece for piece in vocabulary if piece not in ("<|im_start|>", "<|im_end|>")]
    vocabulary |= dict(zip(pieces, [vocabulary[x] for x in reversed(pieces)], strict=True))
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    worker = cluster.decode("--speculative", draft)
    assert worker.wait() == 2
    assert "has another tokenizer" in worker.log


def test_the_operators_processors_are_picked_by_name_and_one_that_raises_fails_alone(
    cluster, llama
):
    offered = ["banned_words=examples.banned_words:BannedWords", f"faulty={__name__}:Faulty"]
    gateway = cluster.gateway()
    decode = cluster.decode(LOGITS_PROCESSOR=",".join(offered), fault="dawdles")
    gateway.wait_to_see(decode)
    bystander = gateway.stream(prompt(5), 100)
    first = next(bystander)

    (the,) = llama.tokenizer.encode(" the")
    ban = [{"name": "banned_words", "args": {"words": ["the"]}}]
    assert tokens_of(gateway.complete("Hi", 5, logit_bias={the: 100})) == [the] * 5
    assert the not in tokens_of(
        gateway.complete("Hi", 5, logit_bias={the: 100}, logits_processors=ban)
    )

    body = {"prompt": "confidential", "logits_processors": [{"name": "faulty"}]} | GREEDY
    status, reply = gateway.call("/v1/completions", body)
    assert (status, "faulty raised KeyError" in reply["error"]["message"]) == (500, True)
    assert "confidential" not in decode.log + gateway.log
    wrong = {"logits_processors": [{"name": "banned_words", "args": {"words": 5}}], "stream": True}
    status, reply = gateway.call("/v1/completions", body | wrong)
    assert (status, "$.words" in reply["error"]["message"]) == (400, True)
    assert streamed_tokens([first, *bystander]) == llama.greedy(prompt(5), 100)
    gateway.wait_until_idle()


def test_an_installed_package_offers_a_processor_by_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[kvrelay.logits_processors]\nmine = {__name__}:Faulty\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert load_processors([])["mine"] is Faulty

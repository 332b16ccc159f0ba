from collections import Counter

import pytest
import torch

from kvrelay_decode.sampling import penalties
from tests.support.engines import Pair
from tests.support.models import VOCAB_SIZE, prompt

PROMPT = prompt(40)
ELABORATE = {
    "temperature": 1.2,
    "seed": 2**64 - 5,
    "top_p": 0.9,
    "top_k": 50,
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.4,
}


@pytest.fixture(params=[False, True], ids=["in step", "overlapped"])
def pair(request, llama, monkeypatch):
    monkeypatch.setattr("kvrelay_decode.step.SCORED_ROWS", 5)
    return Pair(llama.folder, overlap_scheduling=request.param, max_step_tokens=16)


def test_a_stop_token_ends_the_output_and_nothing_follows(pair, llama):
    expected = llama.greedy(PROMPT, 6)
    id = pair.generate(PROMPT, 20, stop_tokens=frozenset([expected[-1]]))
    assert pair.tokens(id) == expected
    assert [update.finish_reason for update in pair.updates[id]] == [None] * 5 + ["stop"]
    pair.assert_at_rest()


def test_a_step_is_launched_before_the_last_one_is_read(llama):
    pair = Pair(llama.folder, overlap_scheduling=True)
    id = pair.submit(PROMPT, 5)
    for _ in range(3):
        pair.turn()
    generation = pair.decode.scheduler.running[0]
    assert len(generation.tokens) - len(PROMPT) == 3
    assert pair.tokens(id) == llama.greedy(PROMPT, 2)


def test_no_token_is_sampled_for_a_limit_of_zero_but_the_prompt_is_cached(pair):
    id = pair.generate(PROMPT, 0)
    assert [(each.tokens, each.finish_reason) for each in pair.updates[id]] == [([], "length")]
    assert pair.report(pair.generate(PROMPT, 1)).cached_tokens == 32


def test_min_tokens_holds_a_stop_token_back(pair):
    id = pair.generate(PROMPT, 9, min_tokens=3, logit_bias={7: 100}, stop_tokens=frozenset([7]))
    assert [token == 7 for token in pair.tokens(id)] == [False, False, False, True]


def test_repetition_penalty_equals_transformers(pair, llama):
    expected = llama.greedy(PROMPT, 30, repetition_penalty=1.8)
    assert expected != llama.greedy(PROMPT, 30)
    assert pair.tokens(pair.generate(PROMPT, 30, repetition_penalty=1.8)) == expected


@pytest.mark.parametrize(("presence", "frequency"), [(-2, 0), (0, -0.7), (1.5, -1.4)])
def test_presence_and_frequency_penalties_follow_openais_formula(pair, llama, presence, frequency):
    expected = []
    for _ in range(25):
        scores = llama.logprobs(PROMPT + expected)[-1].clone()
        for token, count in Counter(expected).items():
            scores[token] -= presence + frequency * count
        expected.append(int(scores.argmax()))
    plain = pair.submit(PROMPT, 25)
    id = pair.generate(PROMPT, 25, presence_penalty=presence, frequency_penalty=frequency)
    assert pair.tokens(id) == expected != pair.tokens(plain) == llama.greedy(PROMPT, 25)


def test_a_seed_fixes_the_tokens_in_any_batch_and_across_a_resume(pair):
    alone = pair.tokens(pair.generate(PROMPT, 20, **ELABORATE))
    neighbour = pair.submit(PROMPT, 20, **ELABORATE | {"seed": 1})
    crowded = pair.submit(PROMPT, 20, hand_off=True, **ELABORATE)
    resumed = pair.generate(PROMPT, 20, output=alone[:7], **ELABORATE)
    assert pair.tokens(crowded) == alone != pair.tokens(neighbour)
    assert pair.tokens(resumed) == alone[7:]


@pytest.mark.parametrize("score_from", [1, 16, 17, 39, 40])
def test_prompt_and_output_logprobs_equal_transformers(pair, llama, score_from):
    pair.generate(PROMPT, 1)
    id = pair.generate(PROMPT, 3, score_from=score_from, top_logprobs=4, temperature=2, seed=3)
    report, tokens = pair.report(id), PROMPT + pair.tokens(id)
    assert report.cached_tokens == (score_from - 1) // 16 * 16

    entries = report.logprobs + [each for update in pair.updates[id] for each in update.logprobs]
    rows = llama.logprobs(tokens)[score_from - 1 : -1]
    for entry, row, token in zip(entries, rows, tokens[score_from:], strict=True):
        assert entry.value == pytest.approx(row[token].item(), abs=1e-4)
        assert [each for each, _ in entry.top] == row.topk(4).indices.tolist()


def test_scores_survive_a_preemption_in_the_middle_of_the_prompt(llama):
    pair = Pair(llama.folder, page_size=4, max_step_tokens=3, max_total_tokens=52)
    older = pair.submit(prompt(3), 40)
    id = pair.generate(PROMPT, 0, score_from=1, top_logprobs=0)
    assert pair.updates[id][0].preemptions
    assert len(pair.tokens(older)) == 40
    expected = llama.logprobs(PROMPT)[range(39), PROMPT[1:]]
    actual = torch.tensor([each.value for each in pair.report(id).logprobs])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("tokens", "count", "settings", "cause"),
    [
        ([VOCAB_SIZE], 1, {}, "vocabulary"),
        ([5], 1, {"logit_bias": {VOCAB_SIZE: 1.0}}, "vocabulary"),
        ([5], 5000, {}, "5001 tokens"),
        ([5], 2, {"output": [6, 7]}, "limit"),
    ],
)
def test_a_request_that_cannot_run_is_refused_alone(pair, llama, tokens, count, settings, cause):
    good = pair.submit(PROMPT, 6)
    bad = pair.generate(tokens, count, **settings)
    assert cause in pair.updates[bad][0].error
    assert pair.tokens(good) == llama.greedy(PROMPT, 6)


def test_penalties_upload_only_the_new_tokens(llama, monkeypatch):
    pair, sizes = Pair(llama.folder, max_running_requests=2), []
    ids = [pair.submit(prompt(300, seed), 20, repetition_penalty=1.5) for seed in range(3)]
    while len(pair.tokens(ids[2])) < 2:
        pair.turn()
    upload = penalties.upload
    monkeypatch.setattr(
        penalties, "upload", lambda x, *more: sizes.append(len(x)) or upload(x, *more)
    )
    pair.settle()
    assert max(sizes) == 1
    for seed, id in enumerate(ids):
        assert pair.tokens(id) == llama.greedy(prompt(300, seed), 20, repetition_penalty=1.5)

"""Drafts from a checkpoint's MTP layer have the reference's logits, and change no token."""

import pytest
import torch

from kvrelay.errors import StartupError
from kvrelay.protocol.messages import Flush, Origin
from kvrelay_decode.speculation import mtp
from tests.support.engines import GATEWAY, Pair, make_runner, make_spec
from tests.support.models import prompt
from tests.support.mtp import WithMtp
from tests.support.server import Server, tokens_of

FAMILIES = "qwen3.5", "qwen3.5-moe", "qwen3-next", "deepseek-v3", "glm4-moe"
SMALL = {"page_size": 4, "max_step_tokens": 16}


@pytest.fixture(scope="module")
def with_mtp(tiny, tmp_path_factory):
    from functools import cache

    return cache(lambda family: WithMtp(tiny(family), tmp_path_factory.mktemp("mtp")))


def drafting_pair(model, overlap=False, **options):
    """It drafts three tokens wherever it can. Also returns each draft, with its logits."""
    pair = Pair(model.folder, overlap, decode={"speculative": "mtp"}, **SMALL | options)
    speculator, drafts = pair.toolkit.speculator, []
    drafter, draft, describe_rows = speculator.drafter, speculator.drafter.draft, mtp.describe_rows
    speculator.record = lambda *_: None
    speculator.wanted = lambda generation, batch: 3

    def recorded(wanted):
        passes = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(mtp, "describe_rows", lambda *x: passes.append(x[2]) or describe_rows(*x))
            result = draft(wanted)
        for row, (generation, guesses) in enumerate(result.items()):
            logits = torch.stack([each[row] for each in passes[: len(guesses)]])
            drafts.append((generation.tokens.tolist(), guesses, logits))
        return result

    drafter.draft = recorded
    return pair, drafts


def assert_as_reference(model, drafts):
    assert max(len(guesses) for _, guesses, _ in drafts) > 1
    for tokens, guesses, logits in drafts:
        torch.testing.assert_close(logits, model.draft_logits(tokens, guesses), atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_the_references_cold_cached_handed_off_and_preempted(with_mtp, family):
    model = with_mtp(family)
    pair, drafts = drafting_pair(model, overlap=True, max_total_tokens=80)
    prompts = [prompt(37), prompt(33), prompt(1), prompt(37)]
    ids = [pair.submit(each, 9, hand_off=len(each) == 33) for each in prompts]
    pair.settle()
    ids.append(pair.generate(prompts[-1], 9))
    assert [pair.tokens(id) for id in ids] == [model.greedy(x, 9) for x in [*prompts, prompts[-1]]]
    assert (pair.report(ids[1]).transferred_tokens, pair.report(ids[4]).cached_tokens) == (32, 36)
    assert any(pair.updates[id][-1].preemptions for id in ids)
    assert_as_reference(model, drafts)
    pair.assert_at_rest()


@pytest.mark.parametrize(
    "options",
    [
        {"kernels": "torch"},
        pytest.param({"kernels": "triton"}, marks=[pytest.mark.interpreter, pytest.mark.slow]),
        {"page_size": 3, "host_cache_gb": 0.01, "max_total_tokens": 24},
    ],
    ids=["torch", "triton", "host memory"],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold garbage
def test_other_back_ends_and_tiers(with_mtp, options):
    model = with_mtp("glm4-moe")
    pair, drafts = drafting_pair(model, **options)
    for seed in (0, 1, 0) if "host_cache_gb" in options else (0,):
        assert pair.tokens(pair.generate(prompt(16, seed), 4)) == model.greedy(prompt(16, seed), 4)
    assert_as_reference(model, drafts)


@pytest.mark.parametrize("family", ["qwen3.5", "deepseek-v3"])
def test_output_is_the_plain_runs_at_any_temperature_and_drafts_are_accepted(with_mtp, family):
    model = with_mtp(family)
    (pair, drafts), plain, origins = drafting_pair(model), Pair(model.folder, **SMALL), []
    # Where noise outweighs the logits, a random layer guesses right, since it has the same noise.
    for temperature in (0.7, 3, 50):
        id = pair.generate(prompt(21), 20, temperature=temperature, seed=5, top_logprobs=0)
        expected = plain.generate(prompt(21), 20, temperature=temperature, seed=5, top_logprobs=0)
        assert pair.tokens(id) == plain.tokens(expected)
        logprobs = [
            [x.value for update in each for x in update.logprobs]
            for each in (pair.updates[id], plain.updates[expected])
        ]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)
        origins += [origin for update in pair.updates[id] for origin in update.origins]
        pair.decode.handle(GATEWAY, Flush())
    assert 10 < origins.count(Origin.DRAFTED) < sum(len(guesses) for _, guesses, _ in drafts)
    assert_as_reference(model, drafts)


def test_an_8_bit_pool_holds_the_hidden_states_too(with_mtp):
    model = with_mtp("glm4-moe")
    pair, drafts = drafting_pair(model, kv_cache_dtype="fp8")
    plain = Pair(model.folder, kv_cache_dtype="fp8", **SMALL)
    assert pair.tokens(pair.generate(prompt(21), 8, hand_off=True)) == plain.tokens(
        plain.generate(prompt(21), 8)
    )
    assert drafts and all(logits.isfinite().all() for _, _, logits in drafts)


def test_a_checkpoint_or_a_worker_without_the_layer_is_named(tiny, llama, with_mtp):
    with pytest.raises(StartupError, match="--speculative mtp needs a checkpoint with an MTP"):
        make_spec(llama.folder, mtp=True)
    with pytest.raises(StartupError, match=r"cannot load the MTP layer: .* no tensor mtp\."):
        make_runner(tiny("qwen3.5").folder, mtp=True)
    ours, theirs = (make_runner(with_mtp("qwen3.5").folder, mtp=each) for each in (True, False))
    assert ours.fingerprint.differences(theirs.fingerprint) == "mtp True against none"


def test_served_on_two_ranks_with_acceptance_reported(with_mtp):
    model, hot = with_mtp("qwen3.5-moe"), {"temperature": 50, "seed": 1}
    flags = "--speculative", "mtp", "--tp", 2, "--local-prefill-tokens", 0
    with Server(model.folder, *flags) as server:
        greedy = server.complete(prompt(70), 12)
        assert tokens_of(greedy) == model.greedy(prompt(70), 12)
        assert greedy["stats"]["transferred_tokens"] == 64
        stats = server.complete(prompt(70), 40, **hot)["stats"]
        assert 0 < stats["accepted_tokens"] <= stats["drafted_tokens"]

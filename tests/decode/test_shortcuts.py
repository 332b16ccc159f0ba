"""Jump-forward and speculation change how many steps a reply takes, and nothing else."""

import json
import math
import re
from contextlib import suppress
from datetime import date, datetime, time
from functools import cache, partial
from itertools import product

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.grammar import GrammarError
from kvrelay.kvcache.hashing import token_array
from kvrelay.processors import LogitsProcessor
from kvrelay.protocol.messages import Cancel, Origin, ProcessorCall
from kvrelay_decode.generation import Generation
from kvrelay_decode.speculation import draft_model, speculator
from kvrelay_decode.speculation.ngram import MATCH_LENGTHS, look_up
from kvrelay_gateway.input.structured import lark
from kvrelay_gateway.input.structured.schemas.rewriting import EnforceableSchema
from tests.support.engines import GATEWAY, Pair
from tests.support.models import END_OF_TURN, prompt
from tests.support.schemas import PERSON, SCHEMAS

ENDS = {"stop_tokens": frozenset([END_OF_TURN])}
SAMPLED = {"temperature": 1.0, "seed": 5, "top_p": 0.95}
PLAIN = {"enable_jump_forward": False}


def grammar_of(schema):
    return f"start: {lark.json_value(EnforceableSchema(schema, is_strict=True).whole())}"


def call(name, **args):
    return (ProcessorCall(name, json.dumps(args).encode()),)


def lazy_settings(llama):
    """The text is free, but for what follows each "Q", which the model is made to like."""
    grammar = 'start: "(forced) " /[0-9]{2}/ "."'
    bias = {llama.tokenizer.encode("Q")[0]: 5.0}
    return {"grammar": grammar, "grammar_trigger": "Q", "logit_bias": bias} | SAMPLED


@pytest.fixture(scope="module")
def pairs(llama):
    return cache(lambda ahead=False, **decode: Pair(llama.folder, ahead, decode=decode))


@pytest.fixture
def eager(monkeypatch):
    """Drafts are free, so they are made however often they fail."""
    monkeypatch.setitem(speculator.ROW_COST, "cpu", 0)
    monkeypatch.setattr(draft_model, "relative_cost", lambda *_: 0)


def run(pair, tokens, count, **settings):
    id = pair.generate(tokens, count, **settings)
    pair.assert_at_rest()
    return Reply(pair.updates[id])


class Reply:
    def __init__(self, updates):
        self.tokens = [token for each in updates for token in each.tokens]
        self.origins = [origin for each in updates for origin in each.origins]
        self.logprobs = [logprob.value for each in updates for logprob in each.logprobs or ()]
        self.drafted = sum(each.drafted for each in updates)
        self.steps, self.last = max(each.steps for each in updates), updates[-1]


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_output_is_valid_and_the_same_with_jump_forward_on_and_off(pairs, llama, name):
    validator = jsonschema.Draft202012Validator
    for seed in range(3):
        settings = {"grammar": grammar_of(SCHEMAS[name]), "temperature": 2.0, "seed": seed} | ENDS
        on, off = (
            run(pair, prompt(9, name), 400, **settings) for pair in (pairs(), pairs(**PLAIN))
        )
        assert (on.tokens, on.last.finish_reason) == (off.tokens, "stop")
        text = llama.tokenizer.decode([each for each in on.tokens if each != END_OF_TURN])
        validator(SCHEMAS[name], format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))
        assert on.steps == max(1, on.origins.count(Origin.SAMPLED))
        assert (off.steps, set(off.origins)) == (len(off.tokens), {Origin.SAMPLED})


@pytest.mark.parametrize("speculative", [None, "ngram", "draft"])
@pytest.mark.parametrize("jumps", [False, True])
@pytest.mark.parametrize("overlap_scheduling", [pytest.param(False, marks=pytest.mark.slow), True])
def test_any_mix_of_requests_gives_its_plain_tokens(
    pairs, tiny, llama, eager, speculative, jumps, overlap_scheduling
):
    repetitive = prompt(6) * 5
    requests = [
        (repetitive, 40, {}),
        (repetitive, 40, {"logit_bias": dict.fromkeys(repetitive[:3], 9.0)} | SAMPLED),
        (prompt(50), 60, {"grammar": grammar_of(PERSON)} | SAMPLED | ENDS),
        (prompt(20), 90, {"grammar": grammar_of(SCHEMAS["list of records"]), "top_logprobs": 2}),
        (
            prompt(21),
            30,
            {"frequency_penalty": 0.5, "repetition_penalty": 1.2, "min_tokens": 9} | ENDS,
        ),
        (repetitive, 30, {"processors": call("no_repeat_ngram", size=3), "top_logprobs": 0}),
        (prompt(22), 50, {"grammar": "start: /(ab|cd ){9}/", "presence_penalty": 1} | SAMPLED),
        (repetitive, 70, lazy_settings(llama) | {"frequency_penalty": 0.1}),
    ]
    # Another family with the same seed agrees with the target on some tokens only.
    draft = {"draft": llama.folder if jumps else tiny("mistral").folder}.get(
        speculative, speculative
    )
    decode = {"speculative": draft, "enable_jump_forward": jumps}
    pair = Pair(
        llama.folder,
        overlap_scheduling,
        decode=decode,
        max_total_tokens=160,
        max_step_tokens=48,
        page_size=4,
    )
    ids = [
        pair.submit(tokens, count, hand_off=bool(at % 2), **more)
        for at, (tokens, count, more) in enumerate(requests)
    ]
    pair.settle()
    pair.assert_at_rest()
    replies = [Reply(pair.updates[id]) for id in ids]
    for reply, (tokens, count, more) in zip(replies, requests, strict=True):
        plain = run(pairs(**PLAIN), tokens, count, **more)
        assert (reply.tokens, reply.last.finish_reason) == (plain.tokens, plain.last.finish_reason)
        assert reply.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
    origins = [origin for reply in replies for origin in reply.origins]
    assert (Origin.FORCED in origins, Origin.DRAFTED in origins) == (jumps, bool(speculative))
    assert any(reply.last.preemptions for reply in replies)

    # What was cached along the way is right: no page holds the KV of a rejected draft.
    longer = repetitive + replies[0].tokens
    assert run(pair, longer, 3).tokens == llama.greedy(longer, 3)


@pytest.mark.parametrize("overlap_scheduling", [False, True])
def test_a_lazy_grammar_holds_only_what_follows_its_trigger(
    pairs, llama, monkeypatch, overlap_scheduling
):
    pair, settings, masked = pairs(overlap_scheduling), lazy_settings(llama), []
    fill = Generation.fill_masks
    monkeypatch.setattr(Generation, "fill_masks", lambda *args: masked.append(fill(*args)))
    tokens = run(pair, prompt(9), 120, **settings).tokens
    first, *held, _ = llama.tokenizer.decode(tokens).split("Q")
    assert len(held) > 1 and all(re.match(r"\(forced\) \d\d\.", each) for each in held)
    assert any(len(each) > len("(forced) 00.") for each in held)
    assert 0 < len(masked) <= 3 * (len(held) + 1)

    free = run(pair, prompt(9), 120, **settings | {"grammar": None, "grammar_trigger": None})
    assert llama.tokenizer.decode(free.tokens).startswith(f"{first}Q")
    for cut in range(1, 60, 4):
        assert run(pair, prompt(9), 120, output=tokens[:cut], **settings).tokens == tokens[cut:]


def test_a_token_that_goes_on_past_a_trigger_opens_a_call_only_if_one_goes_on_so(pairs, llama):
    (token,) = llama.tokenizer.encode(" the")
    start = partial(pairs().toolkit.grammars.start, output=[token], trigger=" t")
    assert start('start: "hex" /[0-9]/').constraint.forced == llama.tokenizer.encode("x")
    assert start('start: "ex" /[0-9]/').constraint is None


@pytest.mark.parametrize("format", ["date", "time", "date-time"])
def test_dates_and_times_are_ones_that_python_reads(pairs, llama, format):
    grammars, encode = pairs().toolkit.grammars, llama.tokenizer.encode
    kind = {"date": date, "time": time, "date-time": datetime}[format]
    days = [
        f"{year:04}-02-{day}" for year in (0, 4, 1900, 2000, 2023, 2024) for day in (28, 29, 30)
    ]
    days += ["2023-04-31", "2023-12-31"]
    times = ["23:59:59.5Z", "05:10:60Z", "00:00:00+02:00"]
    texts = {"date": days, "time": times, "date-time": map("T".join, product(days, times))}[format]
    for text in texts:
        outcomes = []
        for read in (
            partial(kind.fromisoformat, text),
            partial(grammars.start, grammar_of({"format": format}), encode(json.dumps(text))),
        ):
            with suppress(ValueError, GrammarError):
                outcomes.append(read())
        assert len(outcomes) != 1, (text, outcomes)


def test_forced_tokens_have_the_models_own_logprobs_and_take_no_more_steps(pairs, llama):
    settings = {"grammar": grammar_of(PERSON)}
    reply = run(pairs(), prompt(9), 99, top_logprobs=0, **settings)
    expected = llama.logprobs(prompt(9) + reply.tokens)[8:-1]
    assert reply.logprobs == pytest.approx(
        expected[range(len(expected)), reply.tokens].tolist(), abs=1e-3
    )
    assert reply.steps <= run(pairs(), prompt(9), 99, **settings).steps + 1


@pytest.mark.parametrize("shortcut", ["forced", "forced with logprobs", "drafted"])
def test_a_limit_or_a_resume_may_fall_anywhere_in_a_run(pairs, llama, shortcut):
    pair = pairs(speculative=llama.folder) if shortcut == "drafted" else pairs()
    settings = {
        "grammar": grammar_of(SCHEMAS["non-ASCII enum"] if shortcut == "forced" else PERSON)
    }
    settings |= SAMPLED | ({"top_logprobs": 0} if "logprobs" in shortcut else {})
    whole = run(pair, prompt(9), 99, **settings).tokens
    for cut in range(1, len(whole), 3):
        reply = run(pair, prompt(9), cut, **settings)
        assert (reply.tokens, reply.last.finish_reason) == (whole[:cut], "length")
        assert run(pair, prompt(9), 99, output=whole[:cut], **settings).tokens == whole[cut:]


@pytest.mark.interpreter
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold garbage
def test_a_forced_run_shares_a_graph_with_other_requests(pairs, llama, monkeypatch):
    monkeypatch.setattr("kvrelay_kernels.triton_ops.attention.MAX_SPLITS", 2)
    options = {"kernels": "triton", "max_step_tokens": 16, "max_running_requests": 2}
    pair = Pair(llama.folder, True, {"kernels": "torch"}, decode={}, **options)
    pair.decode.runner.capture_graphs(lambda forward: forward)
    find, found = pair.decode.runner._graphs.find, []
    monkeypatch.setattr(
        pair.decode.runner._graphs,
        "find",
        lambda count: found.append((count, find(count))) or found[-1][1],
    )
    grammar = 'start: /[ab]/ ": the quick fox " /[cd]/'
    ids = pair.submit(prompt(3), 30, grammar=grammar), pair.submit(prompt(4), 2)
    pair.settle()
    assert pair.tokens(ids[0]) == run(pairs(**PLAIN), prompt(3), 30, grammar=grammar).tokens
    assert pair.tokens(ids[1]) == llama.greedy(prompt(4), 2)
    assert found[1][0] > 4
    assert all(graph for _, graph in found)


def test_a_grammar_ends_a_reply_whatever_min_tokens_says_but_only_when_it_must(pairs):
    ending = {"logit_bias": {END_OF_TURN: 100.0}}
    assert len(run(pairs(), [5], 20, grammar="start: /[0-9]+/", **ending, **ENDS).tokens) == 2
    assert (
        len(run(pairs(), [5], 20, grammar="start: /[0-9]+/", min_tokens=6, **ending, **ENDS).tokens)
        == 7
    )
    assert (
        len(run(pairs(), [5], 20, grammar="start: /[0-9]+/", **ending).tokens) == 20
    )  # ignore_eos
    reply = run(pairs(), [5], 20, grammar="start: /[0-9]{2}/", min_tokens=6, **ENDS)
    assert (len(reply.tokens), reply.last.finish_reason) == (2, "stop")


@pytest.mark.parametrize("grammar", ["start: missing", "start: /[ab]/ loop\nloop: loop"])
def test_a_grammar_that_fails_early_or_late_fails_only_its_request(pairs, llama, grammar):
    pair = pairs()
    bad, good = pair.submit([5], 9, grammar=grammar), pair.submit(prompt(5), 9)
    pair.settle()
    assert pair.updates[bad][-1].error_field == "grammar"
    assert pair.tokens(good) == llama.greedy(prompt(5), 9)
    pair.assert_at_rest()


def test_a_request_can_be_cancelled_while_its_grammar_compiles(pairs):
    id = pairs().submit([5], 9, grammar="start: /a+/")
    pairs().decode.handle(GATEWAY, Cancel(id))
    pairs().settle()
    assert not pairs().updates[id]
    pairs().assert_at_rest()


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_repeat_ngram_equals_transformers(pairs, llama, size):
    tokens = prompt(5) * 2 + llama.greedy(prompt(5) * 2, 30)[:25]
    reply = run(pairs(), tokens, 60, processors=call("no_repeat_ngram", size=size))
    assert reply.tokens == llama.greedy(tokens, 60, no_repeat_ngram_size=size)


class Ban(LogitsProcessor, frozen=True):
    tokens: list[int]

    def apply(self, logits, context):
        logits[self.tokens] = -math.inf
        if set(context.output) & set(self.tokens):
            raise AssertionError("only a rejected draft can have got here")


def test_a_banned_token_never_appears_however_often_it_is_drafted(llama, eager):
    decode = {"speculative": llama.folder, "logits_processor": (f"ban={__name__}:Ban",)}
    pair, favourites = Pair(llama.folder, decode=decode), llama.greedy(prompt(5), 12)[::2]
    reply = run(pair, prompt(5), 40, processors=call("ban", tokens=favourites))
    assert reply.tokens == llama.greedy(prompt(5), 40, suppress_tokens=favourites)
    assert 0 < reply.origins.count(Origin.DRAFTED) < reply.drafted

    everything = run(pair, prompt(5), 4, processors=call("ban", tokens=list(range(400))))
    assert (everything.tokens, everything.last.error_field) == ([], "logits_processors")


def test_drafting_backs_off_when_it_fails_or_the_batch_is_large_and_comes_back(llama, monkeypatch):
    pair = Pair(llama.folder, decode={"speculative": "ngram"})
    expected, drafter = llama.greedy(prompt(5), 400), pair.toolkit.speculator.drafter

    def wrong_then_right(wanted):
        starts = {each: each.num_committed - 5 for each in wanted}
        return {
            each: expected[at : at + wanted[each]] if at >= 200 else [0] * wanted[each]
            for each, at in starts.items()
        }

    monkeypatch.setattr(drafter, "may_draft", lambda _: True)
    monkeypatch.setattr(drafter, "draft", wrong_then_right)
    assert run(pair, prompt(5), 200).drafted < 25
    reply = run(pair, prompt(5), 400)
    assert reply.tokens == expected
    assert reply.origins.count(Origin.DRAFTED) > 100

    ids = [pair.submit(prompt(5), 20) for _ in range(speculator.MAX_BATCH["cpu"] + 1)]
    pair.settle()
    assert not any(Reply(pair.updates[id]).drafted for id in ids)


def test_a_draft_model_that_agrees_is_always_accepted_at_any_temperature(llama, eager):
    pair = Pair(llama.folder, decode={"speculative": llama.folder, "speculative_tokens": 4})
    reply = run(pair, prompt(9), 50, **SAMPLED)
    assert (reply.drafted, reply.origins.count(Origin.DRAFTED), reply.steps) == (40, 40, 10)


@given(st.lists(st.sampled_from([0, 1, 256, 257, 65536]), min_size=1, max_size=30))
def test_lookup_goes_on_from_the_latest_longest_match(tokens):
    starts = (
        end
        for length in MATCH_LENGTHS
        for end in range(len(tokens) - 1, length - 1, -1)
        if tokens[end - length : end] == tokens[-length:]
    )
    start = next(starts, None)
    assert look_up(token_array(tokens), 3) == ((tokens[start:] * 3)[:3] if start else [])

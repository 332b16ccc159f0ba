"""Plans, traces and the arithmetic of results, with no server and no clock."""

import json
import operator
import statistics
from itertools import pairwise, takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.errors import StartupError
from kvrelay_cli.commands.bench.load import Load, Record
from kvrelay_cli.commands.bench.options import Limits, RequestOptions, Shape
from kvrelay_cli.commands.bench.prompts import History
from kvrelay_cli.commands.bench.results import summarize
from kvrelay_cli.commands.bench.trace import Line, read_trace
from kvrelay_cli.commands.bench.workloads import make_plans
from kvrelay_cli.remote import Choice, Usage, base_url

TRACE = (
    '{"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n'
    '{"timestamp": 3000, "input_length": 512, "output_length": 7, "hash_ids": [0]}\n'
)
SMALL = st.integers(1, 5)


@given(requests=SMALL, turns=SMALL, prefixes=SMALL, prefix=SMALL, own=SMALL, output=SMALL)
def test_the_best_hit_rate_and_the_longest_request_are_those_of_the_prompts(
    requests, turns, prefixes, prefix, own, output
):
    lengths = {"prefix_tokens": prefix, "input_tokens": own, "output_tokens": output}
    (plan,) = make_plans([], Shape(requests=requests, turns=turns, prefixes=prefixes, **lengths), 0)
    cache, hits, total = [[]], 0, 0
    for conversation in plan.conversations:
        history = History(plan.salt, RequestOptions(vocab_size=2**24), {})
        for turn in conversation:
            prompt = history.ask(turn)["prompt"]
            hits += max(sum(takewhile(bool, map(operator.eq, prompt, each))) for each in cache)
            total += len(prompt)
            history.hear(turn, "", [])
            cache.append(list(history.ask(turn._replace(pieces=[]))["prompt"]))
    assert plan.best_hit_rate() == hits / total
    assert plan.longest() == max(map(len, cache))


def test_arrivals_are_poisson():
    (plan,) = make_plans([], Shape(requests=5000, rate=20), 0)
    waits = [later - earlier for earlier, later in pairwise(plan.arrivals)]
    assert statistics.mean(waits) == pytest.approx(1 / 20, rel=0.05)
    assert statistics.stdev(waits) == pytest.approx(1 / 20, rel=0.05)


def test_a_trace_keeps_its_own_times_unless_a_flag_sets_the_pace(tmp_path):
    (path := tmp_path / "trace").write_text(TRACE)

    def arrivals(**flags):
        return make_plans([], Shape(trace_file=str(path), **flags), 0)[0].arrivals

    assert (arrivals(), arrivals(trace_speed=2), arrivals(requests=1)) == ([0, 3], [0, 1.5], [0])
    assert arrivals(concurrency=2) is None
    assert arrivals(rate=1000)[1] < 0.1


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        (["sisi"], {}, "choose from siso, silo"),
        ([], {"rate": 1, "concurrency": 1}, "contradict"),
        ([], {"prefixes": 2}, "--prefixes needs --prefix-tokens"),
        ([], {"cold_prompt_seconds": 2}, "needs --cold-prompt-tokens"),
        ([], {"trace_speed": 2}, "--trace-speed needs --trace"),
        (["siso"], {"trace_file": "x"}, "leave out siso"),
        ([], {"trace_file": "x", "turns": 2}, "leave out --turns"),
        ([], {"trace_file": "x", "trace_speed": 2, "rate": 1}, "contradicts"),
        ([], {"trace_file": "missing.jsonl"}, "cannot read missing.jsonl: No such file"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(names, flags, message):
    with pytest.raises(StartupError, match=message):
        make_plans(names, Shape(**flags), 0)


@pytest.mark.parametrize(
    "saved",
    [
        TRACE.rstrip(),
        "\ufeff" + TRACE.replace("\n", "\r\n"),
        "\n" + TRACE.replace("\n", " \n\t\n"),
        "".join(reversed(TRACE.splitlines(keepends=True))),
        TRACE.replace("600", "600.0").replace("}", ', "type": "text"}'),
        TRACE.replace(": 0,", ": 1700000000000,").replace("3000", "1700000003000"),
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "trace").write_bytes(saved.encode())
    assert read_trace(path) == [Line(**json.loads(line)) for line in TRACE.splitlines()]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"\n", "holds no requests"),
        (TRACE.encode("utf-16"), "save it as UTF-8"),
        (TRACE[:-9].encode(), "line 2: .*truncated"),
        (TRACE.replace("output_length", "out").encode(), "line 1: .*`output_length`"),
        (TRACE.replace("512", "-1").encode(), r"line 2: .*input_length"),
        (TRACE.replace("600", "32").encode(), "line 1: 2 hash_ids are too many for 32 tokens"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, saved, message):
    (path := tmp_path / "trace").write_bytes(saved)
    with pytest.raises(StartupError, match=message):
        read_trace(path)


def record(*chunks):
    """Each chunk is its time in ms, and its number of tokens."""
    tokens = sum(count for _, count in chunks)
    record = Record(10, tokens, sent_at=0, usage=Usage(10, tokens))
    for at, count in chunks:
        reason = "length" if at == chunks[-1][0] else None
        record.note(Choice(token_ids=[1] * count, finish_reason=reason), at / 1000)
    return record


@pytest.mark.parametrize(
    ("limits", "good_tokens"),
    [
        ({"max_ttft_ms": 150}, 9),
        ({"max_tpot_ms": 15}, 9),
        ({"max_gap_ms": 25}, 3),
        ({"max_latency_ms": 400}, 12),
        ({"max_ttft_ms": 150, "max_gap_ms": 25}, 0),
    ],
)
def test_times_are_by_the_token_and_goodput_needs_every_limit_kept(limits, good_tokens):
    load = Load(None, make_plans([], Shape(), 0)[0], RequestOptions(), {})
    load.records = [record((100, 3), (130, 2), (160, 4)), record((300, 1), (320, 1), (340, 1))]
    load.seconds = 2
    result = summarize(load, Limits(**limits))
    assert (result.output_tokens_per_second, result.input_tokens_per_second) == (6, 10)
    assert (result.ttft_ms.p50, result.ttft_ms.p90, result.latency_ms.max) == (200, 280, 340)
    assert (result.tpot_ms.mean, result.tpot_ms.max, result.gap_ms.max) == (15, 20, 30)
    assert result.goodput.output_tokens_per_second == good_tokens / 2


@pytest.mark.parametrize(
    ("given", "base"),
    [
        ("localhost:9", "http://localhost:9/v1"),
        ("http://[::1]:9/", "http://[::1]:9/v1"),
        ("https://host.example/v1/", "https://host.example/v1"),
        ("https://host.example/api/openai", "https://host.example/api/openai"),
    ],
)
def test_a_url_may_be_an_address_or_a_base(given, base):
    assert base_url(given) == base


@pytest.mark.parametrize("given", ["", "ftp://host", "host:port", "http://[", "me:hunter2@host"])
def test_a_bad_url_is_named_and_not_quoted(given):
    with pytest.raises(StartupError, match="--url must be like") as error:
        base_url(given)
    assert "hunter2" not in str(error.value)

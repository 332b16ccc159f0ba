"""`kvrelay bench` as a command, against kvrelay and against other makers' servers."""

import json
import signal
import sys
import time
from collections import Counter

import pytest
from aiohttp import web

from kvrelay_cli.commands.bench.load import Record
from kvrelay_cli.commands.bench.plot import draw
from kvrelay_cli.commands.bench.results import read_run
from kvrelay_cli.main import main
from tests.support.cluster import Cluster, Service
from tests.support.models import VOCAB_SIZE
from tests.support.scripted_server import ScriptedServer, delta, obliging, text, usage
from tests.support.server import wait_for

SMALL = "--requests 4 --input-tokens 20 --output-tokens 6"


@pytest.fixture
def kvrelay(monkeypatch, capsys, caplog):
    """Runs the command here. Returns its status, and all that it said."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvrelay", *map(str, arguments)])
        caplog.clear()
        try:
            status = main() or 0
        except SystemExit as exit:
            status = exit.code
        return status, "".join([*capsys.readouterr(), *caplog.messages])

    return run


@pytest.fixture
def bench(kvrelay, tmp_path):
    def run(server, flags, *more, status=0, file=tmp_path / "run.json"):
        common = ["--url", server.url, "--warmup-requests", 0, "--json", file]
        ended, run.output = kvrelay("bench", *common, *flags.split(), *more)
        assert ended == status, run.output
        return json.loads(file.read_text())["results"] if status < 2 else None

    return run


@pytest.fixture(scope="module")
def gateway(llama):
    with Cluster(llama.folder, API_KEY="one,two") as cluster:
        gateway, worker = cluster.gateway(), cluster.decode()
        gateway.headers = {"Authorization": "Bearer one"}
        gateway.wait_to_see(worker)
        yield gateway


@pytest.fixture
def tiny_ids(monkeypatch):
    monkeypatch.setenv("KVRELAY_API_KEY", "one,two")
    monkeypatch.setenv("KVRELAY_VOCAB_SIZE", str(VOCAB_SIZE))


def test_its_counts_and_hit_rates_are_those_of_the_servers_metrics(bench, gateway, tiny_ids):
    before = gateway.metrics()
    plain, turns = bench(
        gateway, "liso multi-turn --requests 3 --input-tokens 40 --output-tokens 9"
    )
    (prefix,) = bench(gateway, f"prefix {SMALL} --prefixes 2 --prefix-tokens 64 --concurrency 1")
    counted = Counter(gateway.metrics())
    counted.subtract(before)

    results = plain, turns, prefix
    assert [each["completed"] for each in results] == [3, 12, 4]
    assert [each["output_tokens"] for each in results] == [27, 108, 24]
    assert counted["kvrelay_output_tokens_total"] == 27 + 108 + 24
    computed = sum(each["input_tokens"] * (1 - each["hit_rate"]) for each in results)
    assert counted["kvrelay_prompt_tokens_total", "computed"] == round(computed)
    assert plain["hit_rate"] == plain["best_hit_rate"] == 0
    assert prefix["hit_rate"] == prefix["best_hit_rate"] == 2 * 64 / (4 * 84)
    # Turns of 49 tokens: the third page of each is a hit only if the reply's own ids went back.
    assert turns["hit_rate"] == (48 + 96 + 144) / (40 + 89 + 138 + 187)


def test_a_repeated_run_is_told_to_change_its_seed(bench, gateway, tiny_ids):
    rates = []
    for seed in (5, 6, 5):
        rates += [each["hit_rate"] for each in bench(gateway, f"{SMALL} --seed {seed}")]
        assert ("change --seed" in bench.output) is (len(rates) == 3)
    assert rates == [0, 0, 16 / 20]


@pytest.mark.parametrize("form", ["text", "chat"])
def test_words_need_no_knowledge_of_the_vocabulary(bench, gateway, form):
    flags = f"multi-turn {SMALL} --turns 2 --rate 50 --prompt-format {form} --api-key two"
    (result,) = bench(gateway, flags)
    assert (result["completed"], result["output_tokens"]) == (8, 48)
    assert result["hit_rate"] > 0.2


def test_a_server_that_cannot_take_the_requests_says_so_before_the_run(kvrelay, gateway):
    def refusal(*flags):
        status, output = kvrelay("bench", "--url", gateway.url, *flags)
        assert status == 2
        return output

    assert refusal().endswith("needs a key; set --api-key or KVRELAY_API_KEY")
    assert "refused the key" in refusal("--api-key", "three")
    assert "context of 4224 tokens, and the model has 2048" in refusal("liso", "--api-key", "one")
    cause, remedy = refusal("--api-key", "one").splitlines()
    assert "is not in 0 to 399" in cause and "--vocab-size" in remedy


def test_the_seed_fixes_every_request(bench):
    def prompts(seed):
        with ScriptedServer() as server:
            bench(server, f"prefix {SMALL} --prefixes 2 --prefix-tokens 30 --seed {seed}")
        return sorted(tuple(body["prompt"]) for body in server.bodies)

    first = prompts(1)
    assert first == prompts(1)
    assert not {each[:8] for each in first} & {each[:8] for each in prompts(2)}
    assert list(Counter(each[:30] for each in first).values()) == [2, 2]
    assert len({each[30:] for each in first}) == 4


@pytest.mark.parametrize("concurrency", [3, 150])
def test_concurrency_is_reached_and_not_passed(bench, concurrency):
    def waits_for_company(body):
        while server.most_in_flight < concurrency:
            yield 0.02
        yield from obliging(body)

    with ScriptedServer(waits_for_company) as server:
        bench(server, f"--requests {concurrency + 5} --concurrency {concurrency} --output-tokens 2")
    assert (server.most_in_flight, len(server.bodies)) == (concurrency, concurrency + 5)


def test_arrivals_wait_for_no_reply_and_cold_prompts_are_counted_apart(bench):
    def streams_until_disturbed(body):
        while body["max_tokens"] > 1 and (server.most_in_flight < 4 or len(server.bodies) < 6):
            yield 0.02
        yield from obliging(body)

    with ScriptedServer(streams_until_disturbed) as server:
        cold = "--cold-prompt-tokens 99 --cold-prompt-seconds .05"
        (result,) = bench(server, f"interference {SMALL} --rate 1000 {cold}")
    long = [tuple(body["prompt"]) for body in server.bodies if len(body["prompt"]) == 99]
    assert len(set(long)) == len(long) >= 2
    assert (result["completed"], result["input_tokens"]) == (4, 80)
    assert result["cold_ttft_ms"]["p50"] > 0


@pytest.mark.parametrize(
    ("steps", "tokens", "is_counted"),
    [
        ([text("abc"), text("def", finish_reason="length"), usage(20, 6)], 6, True),
        (
            [text("", token_ids=[1, 2]), text("", token_ids=[3] * 4, finish_reason="length")],
            6,
            True,
        ),
        ([delta("", role="assistant"), delta("abc"), delta("def"), delta(None, "stop")], 2, False),
        (
            [b": ping\r\n\r\n", b'data:{"choices":[{"finish_re', b'ason":"stop"}]}\r\n\r\n'],
            1,
            False,
        ),
    ],
)
def test_tokens_are_counted_and_not_chunks_or_else_it_says_so(bench, steps, tokens, is_counted):
    with ScriptedServer(lambda _: steps) as server:
        (result,) = bench(server, SMALL)
    assert (result["output_tokens"], result["tokens_are_counted"]) == (4 * tokens, is_counted)
    assert ("counted as one token" in bench.output) is not is_counted
    assert ("4 replies were shorter" in bench.output) is (tokens < 6)
    assert result["hit_rate"] is None and "not reported" in bench.output


def test_every_kind_of_failure_is_counted_and_none_adds_tokens(bench):
    replies = iter(
        [
            web.json_response({"error": {"message": "busy \x1b[2J"}}, status=429),
            web.json_response({"choices": [{"text": "not streamed", "finish_reason": "stop"}]}),
            [text("a"), {"error": {"message": "lost"}}],
            [text("a")],
            [text("a", finish_reason="abort")],
            [b"data: <html>\n\n"],
            [text("a"), 60],
            [b"data: " + b"x" * 2**24],
            [text("a", finish_reason="length"), usage(20, 6)],
        ]
    )
    with ScriptedServer(lambda _: next(replies)) as server:
        flags = "--requests 9 --timeout-seconds 2 --max-latency-ms 60000"
        (result,) = bench(server, flags, status=1)
    assert (result["completed"], result["failed"], result["output_tokens"]) == (1, 8, 6)
    assert result["goodput"]["share"] == 1 / 9
    assert result["errors"]["the server answered 429: busy \\x1b[2J"] == 1
    assert result["errors"]["the reply failed: lost"] == 1
    assert " failed in other ways" in bench.output and "\x1b" not in bench.output


def test_a_client_that_falls_behind_says_so(bench, monkeypatch):
    note = Record.note
    monkeypatch.setattr(Record, "note", lambda *given: (time.sleep(0.05), note(*given))[1])
    with ScriptedServer() as server:
        bench(server, "--requests 4 --concurrency 1 --output-tokens 1")
    assert "ms late on average" in bench.output


def test_fields_can_be_added_and_taken_out_and_the_key_is_not_saved(bench, tmp_path):
    extra = '{"ignore_eos": null, "top_p": 0.9}'
    with ScriptedServer() as server:
        bench(
            server, f"{SMALL} --temperature .7 --model other --api-key pw1", "--extra-body", extra
        )
    body = server.bodies[0]
    assert (body["model"], body["temperature"], body["top_p"]) == ("other", 0.7, 0.9)
    assert "ignore_eos" not in body and server.keys[0] == "Bearer pw1"
    assert "pw1" not in (tmp_path / "run.json").read_text()


def test_a_trace_is_sent_with_its_own_prefixes_at_the_size_that_is_suggested(bench, tmp_path):
    lines = [(0, 1024, 3, [1, 2]), (40, 1280, 900, [1, 2, 3]), (80, 768, 0, [1, 4])]
    fields = "timestamp", "input_length", "output_length", "hash_ids"
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\n".join(json.dumps(dict(zip(fields, each, strict=True))) for each in lines))
    with ScriptedServer(max_model_len=45) as server:
        bench(server, "--output-tokens 5 --trace", trace, status=2)
        assert bench.output.endswith("try --trace-block-tokens 16")
        (result,) = bench(server, "--output-tokens 5 --trace-block-tokens 16 --trace", trace)
    third, first, second = sorted((body["prompt"] for body in server.bodies), key=len)
    assert (len(first), len(second), len(third)) == (32, 40, 24)
    assert second[:32] == first and third[:16] == first[:16] and third[16:] != first[16:24]
    assert (result["output_tokens"], result["best_hit_rate"]) == (3 + 5 + 1, 48 / 96)
    assert result["seconds"] >= 0.08


def test_ctrl_c_keeps_what_had_finished(tmp_path):
    with ScriptedServer(lambda body: obliging(body) if len(server.bodies) < 3 else [60]) as server:
        flags = ["--concurrency", 1, "--warmup-requests", 0, "--json", tmp_path / "run.json"]
        command = Service(["bench", "--url", server.url, *flags], None, {})
        wait_for(lambda: len(server.bodies) == 3, "the third request")
        assert command.stop(signal.SIGINT) == 130
    (result,) = read_run(tmp_path / "run.json").results
    assert (result.completed, result.is_interrupted) == (2, True)
    assert "2 completed" in command.log and "Traceback" not in command.log


def test_kernels_is_a_command_and_not_a_workload(kvrelay, tmp_path):
    status, output = kvrelay("bench", "kernels", "--json", tmp_path / "absent" / "kernels.json")
    assert status == 2 and "--json: cannot write" in output


def test_a_plot_shows_each_runs_own_figures(bench, kvrelay, tmp_path):
    files = [tmp_path / "ours.json", tmp_path / "theirs.json"]
    with ScriptedServer() as server:
        results = bench(server, f"siso silo {SMALL}", "--label", "_$\\bad$", file=files[0])
        results += bench(server, f"silo {SMALL}", file=files[1])
    files[0].write_text(files[0].read_text(), encoding="utf-8-sig", newline="\r\n")
    files[1].write_text(files[1].read_text(), encoding="utf-16")  # as PowerShell saves it

    throughput, *others = draw(list(map(read_run, files))).axes
    widths = [bar.get_width() for bar in throughput.patches]
    assert widths == [each["output_tokens_per_second"] for each in results]
    assert not any("hit rate" in each.get_title("left") for each in others)
    assert kvrelay("bench", "plot", *files, "--output", tmp_path / "runs.svg")[0] == 0
    assert "theirs" in (tmp_path / "runs.svg").read_text()

    files[1].write_text("[]")
    status, output = kvrelay("bench", "plot", *files)
    assert status == 2 and "theirs.json is not a file from `kvrelay bench --json`" in output

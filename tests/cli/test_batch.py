"""`kvrelay batch` as a process, against a real server and scripted ones."""

import codecs
import itertools
import json
import os
import random
import signal
import subprocess
from collections import Counter
from contextlib import closing, suppress

import psutil
import pytest
from aiohttp import web

from kvrelay.errors import StartupError
from kvrelay_cli.commands.batch.index import Index
from kvrelay_cli.commands.batch.lines import MAX_BRACKETS, MAX_DEPTH, MAX_LINE_BYTES, read_lines
from kvrelay_cli.commands.batch.output import Output, open_output
from kvrelay_cli.commands.batch.prefix import prefix_key
from tests.support.scripted_server import ScriptedServer, dead_address
from tests.support.server import GREEDY, KVRELAY, Server, cached_tokens, is_running, wait_for

POOL_TOKENS, PREFIX_TOKENS = 2048, 256


def request(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def numbered(count):
    return [request(f"id-{at}", prompt=f"prompt {at}", max_tokens=2) for at in range(count)]


def echo(body):
    return web.json_response({"echo": body})


def refusal(status, message="no", **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


class Batch:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        self.input.write_text("".join(f"{line}\n" for line in lines))

    def start(self, *flags, stderr=subprocess.PIPE):
        command = [*KVRELAY, "batch", self.input, "--output", self.output, *map(str, flags)]
        return subprocess.Popen(command, stderr=stderr, text=True)

    def run(self, *flags, status=0):
        return self.finish(self.start(*flags), status)

    def finish(self, process, status):
        log = process.communicate()[1]
        assert process.returncode == status and "Traceback" not in log, log
        return log

    def wait_for_rows(self, count):
        wait_for(lambda: self.output.exists() and self.output.read_text().count("\n") >= count, "")

    @property
    def rows(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def has_each_once(self, count):
        ids = Counter(row["custom_id"] for row in self.rows if not row["error"])
        return len(self.rows) == count and ids == Counter(f"id-{at}" for at in range(count))

    def resume_in_process(self, model=None):
        """Does all that a run does to its files, with an empty reply to each line."""
        with (
            self.input.open("rb") as file,
            open_output(self.output, self.input) as results,
            closing(Index(read_lines(file, model))) as index,
        ):
            output = Output(results, index)
            for line in index.undone(bad=False):
                output.write(line, None)


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


@pytest.fixture(scope="module")
def server(llama):
    flags = "--prefill", 0, "--max-total-tokens", POOL_TOKENS, "--max-overtake-seconds", 0.05
    with Server(llama.folder, *flags) as server:
        yield server


def test_a_shuffled_file_of_six_pools_of_prefixes_reaches_the_best_hit_rate(batch, server):
    rng, groups, each = random.Random(0), 6 * POOL_TOKENS // PREFIX_TOKENS, 16

    def tokens(count):
        return [rng.randrange(2, 250) for _ in range(count)]

    prefixes = [tokens(PREFIX_TOKENS) for _ in range(groups)]
    prompts = [prefix + tokens(8) for prefix in prefixes for _ in range(each)]
    rng.shuffle(prompts)
    batch.write(request(f"id-{at}", prompt=ids, max_tokens=2) for at, ids in enumerate(prompts))
    # So few are in flight that the server's own ordering could not find the prefixes.
    log = batch.run("--url", server.url, "--concurrency", 64)
    cached = sum(cached_tokens(row["response"]["body"]) for row in batch.rows)
    assert batch.has_each_once(len(prompts))
    assert cached >= 0.97 * groups * (each - 1) * PREFIX_TOKENS
    assert f"{cached / sum(map(len, prompts)):.1%} of prompt tokens cached" in log


def test_each_route_gets_its_reply_and_each_bad_line_its_number(batch, server, llama):
    messages = [{"role": "user", "content": "Grüße\u2028\x1b[2J"}]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    lines = [
        request("text", prompt=[5, 6, 7], max_tokens=4, **GREEDY),
        "",
        request("chat", "/v1/chat/completions", messages=messages, max_tokens=2, **streamed),
        request("response", "/v1/responses", input="Hi", max_output_tokens=2, stream=True),
        " \t",
        '{"custom_id": "cut',
        request("text", prompt="again"),
        request("route", "/flush_cache"),
        request(7, prompt="a"),
        "[]",
        request("refused", prompt="a", temperature=-1),
        request("model", prompt="a", model="\x1b[2J"),
        request("large", prompt="a" * 2**24),
    ]
    batch.input.write_bytes(codecs.BOM_UTF8 + "\r\n".join(lines).encode() + b'\r\n"\xff"')
    log = batch.run("--url", server.url, status=1)
    good = {row["custom_id"]: row["response"] for row in batch.rows if not row["error"]}
    assert good.keys() == {"text", "chat", "response"}
    assert good["text"]["body"]["choices"][0]["token_ids"] == llama.greedy([5, 6, 7], 4)
    assert good["chat"]["body"]["object"] == "chat.completion"
    assert good["response"]["body"]["object"] == "response"
    assert all(each["status_code"] == 200 and each["request_id"] for each in good.values())
    assert all(list(row) == ["id", "custom_id", "response", "error"] for row in batch.rows)
    assert {
        row["error"]["line"]: (row["custom_id"], row["response"] and row["response"]["status_code"])
        for row in batch.rows
        if row["error"]
    } == dict.fromkeys([6, 7, 9, 10, 14], (None, None)) | {
        8: ("route", None),
        11: ("refused", 400),
        12: ("model", 404),
        13: ("large", 413),
    }
    assert "12 of 12 rows done, 9 failed" in log and "\x1b" not in log

    before = batch.output.read_bytes()
    batch.input.write_bytes(batch.input.read_bytes()[3:].replace(b"\r\n", b"\n"))
    with dead_address() as address:
        assert "12 of 12 rows done, 9 failed" in batch.run("--url", address, status=1)
    assert batch.output.read_bytes() == before


def test_a_model_that_the_server_lacks_stops_the_run(batch, server):
    batch.write(numbered(3))
    assert "check --model" in batch.run("--url", server.url, "--model", "typo", status=2)
    assert batch.rows == []


def test_a_killed_run_takes_its_server_with_it_and_resumes(batch, server, llama):
    batch.write(request(f"id-{at}", prompt=[at + 2], max_tokens=24, **GREEDY) for at in range(200))
    flags = "--prefill", 0, "--device", "cpu", "--served-model-name", "started"
    process = batch.start("--model", llama.folder, "--concurrency", 2, "--", *flags)
    try:
        batch.wait_for_rows(100)
        children = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
    wait_for(lambda: not any(map(is_running, children)), "the server to end")
    batch.finish(process, -signal.SIGKILL)
    before = batch.output.read_bytes()
    assert len(children) >= 3 and before.count(b"\n") < 200
    assert json.loads(before.splitlines()[0])["response"]["body"]["model"] == "started"
    batch.run("--url", server.url, "--model", llama.folder)
    assert batch.has_each_once(200) and batch.output.read_bytes().startswith(before)


def test_ctrl_c_keeps_the_rows_and_a_second_run_waits_its_turn(batch):
    batch.write(numbered(20))
    calls = itertools.count()
    with ScriptedServer(lambda body: echo(body) if next(calls) < 10 else [600]) as scripted:
        process = batch.start("--url", scripted.url, "--concurrency", 3)
        try:
            wait_for(lambda: scripted.in_flight == 3, "the last requests")
            assert "another run is writing" in batch.run("--url", scripted.url, status=2)
        finally:
            process.send_signal(signal.SIGINT)
        assert "10 of 20 rows done" in batch.finish(process, 130)
        assert len(scripted.bodies) == 13
    with ScriptedServer(echo) as scripted:
        batch.run("--url", scripted.url)
    assert len(scripted.bodies) == 10 and batch.has_each_once(20)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: refusal(401), "refused the key"),
        (lambda: refusal(503, "shutting down\x1b[2J"), r"shutting down\x1b[2J"),
        (lambda: web.Response(text="<html>"), "does not speak OpenAI's API"),
    ],
)
def test_a_fault_of_the_server_stops_the_run_and_writes_no_error_rows(batch, fault, message):
    batch.write(numbered(9))
    calls = itertools.count()
    with ScriptedServer(lambda body: echo(body) if next(calls) < 4 else fault()) as scripted:
        log = batch.run("--url", scripted.url, "--api-key", "key", status=2)
    assert message in log and "resumes" in log and set(scripted.keys) == {"Bearer key"}
    assert [row["error"] for row in batch.rows] == [None] * 4


def test_a_server_that_goes_away_or_falls_silent_stops_the_run(batch):
    batch.write(numbered(5))
    with ScriptedServer(lambda body: [600]) as scripted:
        log = batch.run("--url", scripted.url, "--timeout-seconds", 1, status=2)
        assert "--timeout-seconds" in log
        scripted.bodies.clear()
        process = batch.start("--url", scripted.url)
        wait_for(lambda: len(scripted.bodies) == 5, "the requests")
    assert "cannot reach" in batch.finish(process, 2) and batch.rows == []


@pytest.mark.parametrize(("owner", "tier"), [("kvrelay", {"service_tier": "flex"}), ("other", {})])
def test_what_is_sent_and_that_429_is_sent_again(batch, owner, tier):
    own = {"prompt": "b", "model": "mine", "service_tier": "default"}
    lines = request("a", prompt="a"), request("b", **own), request("c", "/v1/embeddings", input="c")
    batch.write(lines)
    calls = itertools.count()

    def busy_at_first(body):
        return refusal(429) if next(calls) < 4 else echo(body)

    with ScriptedServer(busy_at_first, owned_by=owner) as scripted:
        batch.run("--url", scripted.url)
    assert len(scripted.bodies) == 7
    assert {row["custom_id"]: row["response"]["body"]["echo"] for row in batch.rows} == {
        "a": {"prompt": "a", "model": "scripted"} | tier,
        "b": own,
        "c": {"input": "c", "model": "scripted"},
    }


def test_a_terminal_gets_a_bar(batch):
    batch.write(numbered(5))
    ours, theirs = os.openpty()
    subprocess.run(["stty", "rows", "24", "cols", "120"], stdin=theirs, check=True)
    with ScriptedServer(echo) as scripted:
        assert batch.start("--url", scripted.url, stderr=theirs).wait() == 0
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # which is how a terminal reports its end
        while True:
            screen += os.read(ours, 2**16)
    os.close(ours)
    assert b"0/5" in screen and b"5 of 5 rows done" in screen


def test_mistakes_on_the_command_line_are_named(batch):
    assert "in.jsonl: No such file" in batch.run(status=2) and not batch.output.exists()
    batch.write(numbered(1))
    assert "give --model" in batch.run("--", "--prefill", 0, status=2)
    log = batch.run("--model", "any", "--", "--page-size", 0, status=2)
    assert "--page-size" in log and "did not start" in log


def test_an_output_that_is_cut_at_any_byte_is_repaired(batch):
    batch.write([request("é", prompt="a"), request("ü", prompt="b")])
    batch.resume_in_process()
    whole = batch.output.read_bytes()
    for length in range(len(whole)):
        batch.output.write_bytes(whole[:length])
        batch.resume_in_process()
        assert batch.output.read_bytes() == whole


def test_an_output_of_anything_else_is_refused_and_untouched(batch):
    def results(lines, model=None):
        batch.write(lines)
        batch.resume_in_process(model)
        content = batch.output.read_bytes()
        batch.output.unlink()
        return content

    other_body = results([request("a", prompt="other")])
    other_id = results([request("z", prompt="a")])
    other_model = results([request("a", prompt="a")], "other")
    own = results([request("a", prompt="a")])
    for content in (
        *(other_body, other_id, other_model, other_body[:-1], other_body[:60], own + other_id),
        *(own * 2, own[:60] + b"\n" + own, b"notes", b"{}", b"\xff\0\n", batch.input.read_bytes()),
    ):
        batch.output.write_bytes(content)
        with pytest.raises(StartupError, match="holds something else"):
            batch.resume_in_process()
        assert batch.output.read_bytes() == content
    batch.output.unlink()
    batch.output.symlink_to(batch.input)
    with pytest.raises(StartupError, match="is the input"):
        batch.resume_in_process()


def test_a_line_past_a_limit_is_bad_and_one_at_it_is_not(batch):
    def nested(depth):
        return request("a", prompt="X").replace('"X"', "[" * (depth - 2) + "]" * (depth - 2))

    def sized(length):
        return request("a", prompt="x" * (length - len(request("a", prompt=""))))

    lines = [nested(MAX_DEPTH), nested(MAX_DEPTH + 1), nested(10**5), nested(MAX_BRACKETS + 1)]
    batch.write([*lines, sized(MAX_LINE_BYTES), sized(MAX_LINE_BYTES + 9), *numbered(1)])
    with batch.input.open("rb") as file:
        problems = [line.problem and line.problem.split()[2] for line in read_lines(file, None)]
    assert problems == [None, "nested", "nested", "more", None, "longer", None]


def test_utf_16_is_refused_by_name(batch):
    batch.input.write_text(numbered(1)[0], encoding="utf-16")
    with pytest.raises(StartupError, match="UTF-16"):
        batch.resume_in_process()


def test_prompts_sort_together_however_they_are_spelled_and_wherever_they_part():
    def spellings(document, question):
        system, user = (
            {"role": "system", "content": document},
            {"content": question, "role": "user"},
        )
        parts = {"content": [{"type": "text", "text": document}], "role": "developer"}
        yield {"seed": len(question), "messages": [system, user]}
        yield {"messages": [parts, user], "tools": [{"name": question}]}
        yield {"instructions": document, "input": question}

    common = "All documents begin with this. " * 4000
    bodies = [
        (document, body)
        for question in ("Who?", "Why not?")
        for document in "abc"
        for body in spellings(common + document * 3000, question)
    ]
    in_order = [document for document, _ in sorted(bodies, key=lambda each: prefix_key(each[1]))]
    assert len(list(itertools.groupby(in_order))) == 3


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_million_lines_take_bounded_memory(batch):
    def peak_mib():
        process = batch.start("--url", scripted.url, stderr=subprocess.DEVNULL)
        peak = 0
        while process.poll() is None:
            with suppress(subprocess.TimeoutExpired, psutil.NoSuchProcess):
                peak = max(peak, psutil.Process(process.pid).memory_info().rss)
                scripted.bodies.clear()
                process.wait(0.1)
        assert process.returncode == 0
        return peak / 2**20

    count, rng = 10**6, random.Random(0)
    with batch.input.open("w") as file:
        for at in range(count):
            prompt = f"Document {rng.randrange(1000)}. " * 16 + f"Question {at}?"
            print(request(f"id-{at}", prompt=prompt, max_tokens=1), file=file)
    with ScriptedServer(lambda body: web.json_response({})) as scripted:
        peaks = peak_mib(), peak_mib()  # the second run resumes, and finds every row
    print("peak MiB:", peaks)
    with batch.output.open() as file:
        ids = Counter(json.loads(line)["custom_id"] for line in file)
    assert len(ids) == ids.total() == count and max(peaks) < 250

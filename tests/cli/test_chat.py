"""`kvrelay chat`, on a pseudo-terminal and on pipes."""

import os
import re
import select
import signal
import subprocess
import time
import unicodedata
from contextlib import suppress

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from kvrelay_cli.terminal import printable
from tests.support.cluster import Cluster
from tests.support.scripted_server import ScriptedServer, delta, usage
from tests.support.server import KVRELAY, wait_for

CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"


class Terminal:
    def __init__(self, url, *flags):
        self._keyboard, theirs = os.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *KVRELAY, "chat", "--url", url, *flags],  # so that Ctrl-C signals
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm", "NO_COLOR": "1"},
        )
        os.close(theirs)
        self._screen, self._seen = b"", 0

    def __enter__(self):
        self.until("> ")
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)
        assert b"Traceback" not in self._screen

    def type(self, keys, until=r"\n> "):
        os.write(self._keyboard, keys.encode())
        return self.until(until)

    def until(self, pattern):
        """Returns what has been shown since the last call, up to the pattern's end."""

        def search():
            with suppress(OSError):  # the command has ended
                if select.select([self._keyboard], [], [], 0)[0]:
                    self._screen += os.read(self._keyboard, 2**16)
            return re.match(f"(?s).*?{pattern}".encode(), self._screen[self._seen :])

        match = wait_for(search, pattern, timeout=60)
        self._seen += match.end()
        return re.sub(r"\x1b\[\?2004[hl]|\r", "", match[0].decode(errors="replace"))

    def ask(self, keys):
        return self.type(f"{keys}\r", until=r"\]\r\n[^>]*> ")


def piped(url, text, *flags):
    command = [*KVRELAY, "chat", "--url", url, *flags]
    return subprocess.run(command, input=text.encode(), capture_output=True)


def contents(body):
    return [each["content"] for each in body["messages"]]


def echo(body):
    match contents(body)[-1]:
        case "fail":
            return web.json_response({"error": {"message": "no \x1b[2J"}}, status=400)
        case "ramble":
            return [delta("Well"), 600]
        case "ponder":
            return [600]
        case said:
            return [delta(f"<{said}>"), delta(None, "stop"), usage(9, 3)]


@pytest.fixture(scope="module")
def gateway(llama):
    with Cluster(llama.folder) as cluster:
        gateway, worker = cluster.gateway(), cluster.decode(fault="dawdles")
        gateway.wait_to_see(worker)
        yield gateway


def test_ctrl_c_cancels_the_request_and_the_next_turn_finds_the_first_cached(gateway):
    with Terminal(gateway.url, "--temperature", "0", "--max-tokens", "1500") as terminal:
        terminal.type("The quick brown fox jumps over the lazy dog, and on\r", until=r"on\r\n.{40}")
        assert re.search(r"\n\[first token in \d+ ms, cancelled\]\n", terminal.type(CTRL_C))
        gateway.wait_until_idle()
        assert gateway.metrics()["kvrelay_requests_total", "cancelled"] == 1

        terminal.type("More\r", until=r"More\r\n.{40}")
        assert gateway.metrics()["kvrelay_prompt_tokens_total", "local"] >= 16
        terminal.type(CTRL_C)
        terminal.type(CTRL_D, until="\n")
        assert terminal.process.wait(60) == 0


def test_piped_lines_are_turns_and_only_replies_reach_standard_output(gateway):
    lines = "\ufeffA relay hands the baton on\r\n\r\nAnd then?"
    result = piped(gateway.url, lines, "--max-tokens", "8", "--seed", "3", "--system", "Be brief")
    messages, expected = [{"role": "system", "content": "Be brief"}], ""
    for line in ("A relay hands the baton on", "And then?"):
        messages.append({"role": "user", "content": line})
        body = {"messages": messages, "max_tokens": 8, "seed": 3}
        messages.append(gateway.ok("/v1/chat/completions", body)["choices"][0]["message"])
        expected += printable(messages[-1]["content"]) + "\n"
    assert (result.returncode, result.stdout.decode()) == (0, expected)
    summary = (
        r"\[8 tokens, [\d.]+ tok/s, first token in \d+ ms, (\d+) of \d+ prompt tokens cached, "
        r"cut at the length limit\]\n"
    )
    assert int(re.fullmatch(summary * 2, result.stderr.decode())[2]) >= 16


def test_what_each_key_and_command_leaves_of_the_conversation():
    with ScriptedServer(echo) as server, Terminal(server.url) as terminal:
        assert "\n<héllo>\n[3 tokens, " in terminal.ask("héllo")
        assert "[error: the server answered 400: no \\x1b[2J; /clear" in terminal.ask("fail")
        terminal.type("ramble\r", until="Well")
        terminal.type(CTRL_C)
        terminal.type("ponder\r", until="ponder")
        wait_for(lambda: len(server.bodies) == 4, "the request")
        assert "[cancelled]" in terminal.type(CTRL_C)
        wait_for(lambda: not server.in_flight, "the connections to close")
        terminal.type("unsent", until="unsent")
        assert "Ctrl-D" in terminal.type(CTRL_C)

        terminal.ask("\x1b[200~two\nlines\x1b[201~")  # pasted
        assert contents(server.bodies[-1]) == ["héllo", "<héllo>", "ramble", "Well", "two\nlines"]
        terminal.ask("/clear")
        terminal.ask(UP * 2)
        assert contents(server.bodies[-1]) == ["two\nlines"]
        terminal.type("/exit\r", until="\n")
        assert terminal.process.wait(60) == 0


def test_holding_ctrl_c_down_does_not_end_it():
    with ScriptedServer(echo) as server, Terminal(server.url) as terminal:
        terminal.type("ramble\r", until="Well")
        for _ in range(500):
            terminal.process.send_signal(signal.SIGINT)
            time.sleep(0.0002)
        terminal.until("Ctrl-D")
        terminal.type("\ragain\r", until="again>")


def test_no_escape_sequence_of_the_servers_reaches_the_terminal():
    steps = [delta(reasoning_content="hm\x1b[2J"), delta("a\x1b"), delta("]0;title\x07\r\x9b1m\b")]
    with (
        ScriptedServer(lambda _: [*steps, delta("\tb", "odd\x1b[1m")], id="m\x1b[5m") as server,
        Terminal(server.url) as terminal,
    ):
        shown = terminal.ask("Hi")
        assert b"Chatting with m\\x1b[5m." in terminal._screen
    assert "hm\\x1b[2J\na\\x1b]0;title\\x07\\x9b1m\\x08\tb\n" in shown
    assert "\x1b" not in shown


@given(st.text(st.characters(max_codepoint=0x2100)))
def test_only_control_characters_are_changed(text):
    controls = {each for each in printable(text) if unicodedata.category(each) == "Cc"}
    assert controls <= set("\n\t")
    assert printable(text) == text or not text.isprintable()


def test_from_a_pipe_a_failure_or_a_second_ctrl_c_ends_the_command():
    with ScriptedServer(echo) as server:
        result = piped(server.url, "one\nfail\nthree\n")
        assert (result.returncode, result.stdout, len(server.bodies)) == (2, b"<one>\n", 2)

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*KVRELAY, "chat", "--url", server.url], **pipes) as process:
            process.stdin.write(b"ramble\n" * 9)
            process.stdin.close()
            for expected in (b"Well", b"\nWell"):
                assert process.stdout.read(len(expected)) == expected
                process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130

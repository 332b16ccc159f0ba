"""What a newcomer gets wrong first, with each command: all that it prints, and how it ends."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.cluster import Service
from tests.support.scripted_server import ScriptedServer, dead_address
from tests.support.server import KVRELAY, Server, wait_for
from tests.support.tools import RedisServer, free_port

SERVICES = ["serve", "gateway", "prefill", "decode"]
WITH_WORKERS = ["serve", "prefill", "decode"]
LOG_LINE = re.compile(r"\d{4}-\d\d-\d\dT\S+ [A-Z]+ +\S+ +(.*)")
COMMIT = "a" * 40


def check(status, output, error):
    """Log lines of progress may come first. Then there is one error, and nothing after it."""
    output = re.sub(r"(?m)^(Fetching \d+ files.*)?\n", "", output)  # a progress bar
    lines = [LOG_LINE.fullmatch(line) for line in output.splitlines()]
    assert status == 2 and lines and all(lines), output
    assert not any("error" in line[1] for line in lines[:-1]), output
    assert re.fullmatch(f"error: {error}", lines[-1][1]), output


def check_forked(arguments, error, fault=None):
    command = Service(arguments, fault, {"DEVICE": "cpu"})
    try:
        check(command.wait(), command.log, error)
    finally:
        command.kill()


def check_cold(arguments, error, typed="", **variables):
    streams = {"input": typed, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run([*KVRELAY, *map(str, arguments)], env=os.environ | variables, **streams)
    check(result.returncode, result.stdout, error)


@pytest.fixture(scope="module")
def start():
    """The arguments that would start a service."""

    def arguments(command, model, port=0):
        joining = [] if command == "serve" else ["--redis-url", redis.url]
        return [command, model, "--port", port, *joining]

    with RedisServer() as redis:
        redis.start()
        yield arguments


@pytest.fixture
def folder(llama, tmp_path):
    return Path(shutil.copytree(llama.folder, tmp_path / "model"))


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


class Hub(BaseHTTPRequestHandler):
    """As the real one does, it lists a gated model's files to anyone, and serves none of them."""

    def do_GET(self):
        if "/maker/gated/resolve/" in self.path:
            self._send(401, {"error": "Access is restricted."}, "GatedRepo")
        elif self.path.startswith("/api/models/maker/gated/tree/"):
            self._send(200, [{"type": "file", "path": "config.json", "size": 2, "oid": COMMIT}])
        elif self.path.startswith("/api/models/maker/gated"):
            files = [{"rfilename": "config.json"}]
            self._send(200, {"id": "maker/gated", "sha": COMMIT, "siblings": files})
        else:
            self._send(401, {"error": "Invalid username or password."}, "RepoNotFound")

    do_HEAD = do_GET

    def _send(self, status, body, code=""):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("command", SERVICES)
def test_a_port_in_use(start, command, llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = (
            f"cannot listen on 127.0.0.1:{port}: Address already in use; choose another --port.*"
        )
        check_forked(start(command, llama.folder, port), error)


def test_a_port_that_is_taken_by_one_who_is_still_starting(start, llama):
    port = free_port()
    both = [Service(start("gateway", llama.folder, port), None, {}) for _ in range(2)]
    try:
        (loser,) = wait_for(lambda: [each for each in both if not each.is_alive], "one to fail")
        check(loser.wait(), loser.log, f"cannot listen on 127.0.0.1:{port}: .*--port.*")
    finally:
        for each in both:
            each.kill()


UNKNOWN = "maker/unknown", "'maker/unknown' is neither a folder nor a model.*; check the name.*"
GATED = "maker/gated", "maker/gated is gated: accept its terms .*, then set HF_TOKEN"


@pytest.mark.parametrize(
    ("command", "mistake"),
    [
        ("serve", UNKNOWN),
        ("gateway", GATED),
        pytest.param("serve", GATED, marks=pytest.mark.slow),
        pytest.param("decode", UNKNOWN, marks=pytest.mark.slow),
    ],
)
def test_an_unknown_or_gated_model(start, command, mistake, hub, tmp_path):
    model, error = mistake
    check_cold(start(command, model), error, HF_ENDPOINT=hub, HF_HOME=str(tmp_path))


def test_no_way_to_the_hub(start, tmp_path):
    with dead_address() as address:
        error = "could not download maker/model; check the name and the network.*"
        variables = {"HF_ENDPOINT": f"http://{address}", "HF_HOME": str(tmp_path)}
        check_cold(start("serve", "maker/model"), error, **variables)


@pytest.mark.parametrize("command", SERVICES)
def test_a_folder_that_holds_no_model(start, command, tmp_path):
    check_forked(start(command, tmp_path), ".* has no config.json; .*")


@pytest.mark.parametrize("command", SERVICES)
def test_an_unsupported_architecture(start, command, folder):
    edit_config(folder, architectures=["MambaForCausalLM"], model_type="mamba")
    error = "model_type 'mamba' is not supported: .* a recurrent state .*"
    check_forked(start(command, folder), error)


@pytest.mark.parametrize("command", WITH_WORKERS)
def test_no_gpu(start, command, llama):
    arguments = [*start(command, llama.folder), "--device", "cuda"]
    check_forked(arguments, "--device cuda: torch .* finds no GPU; .*--device cpu.*")


@pytest.mark.parametrize("command", WITH_WORKERS)
def test_too_little_memory(start, command, folder):
    error = r"too little memory: [\d,.]+ GiB are needed for {}, and there are [\d.]+; try .*{}.*"
    arguments = [*start(command, folder), "--max-total-tokens", 2**31 - 1]
    edit_config(folder, num_hidden_layers=100)
    check_forked(arguments, error.format("the full caches .*", "fewer --max-total-tokens"))
    edit_config(folder, intermediate_size=2**30)
    check_forked(start(command, folder), error.format("the weights .*", "--quantization"))


def test_a_chat_template_that_is_cut_short(start, folder):
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text()[:60])
    check_forked(start("gateway", folder), "the chat template in .* may be cut short: line .*")


@pytest.mark.parametrize("command", ["serve", "gateway"])
def test_no_room_for_a_temporary_file(start, command, llama):
    error = "cannot write a temporary file: .*TMPDIR"
    check_forked(start(command, llama.folder), error, fault="has_full_disk")


@pytest.mark.parametrize("command", ["chat", "bench"])
def test_an_unreachable_gateway(command):
    with dead_address() as address:
        error = rf"cannot reach http://{address}/v1 \(connection refused\); start a server .*--url"
        check_forked([command, "--url", address], error)


@pytest.mark.parametrize("command", ["chat", "bench"])
def test_a_url_with_a_wrong_path(command):
    with ScriptedServer() as server:
        error = r".*/v2/models lists no model \(status 404\); check --url.*"
        check_forked([command, "--url", f"{server.url}/v2"], error)


@pytest.mark.slow
def test_a_model_with_no_chat_template_still_completes_and_says_how(folder):
    (folder / "chat_template.jinja").unlink()
    error = (
        "the server answered 400: messages: this model has no chat template; .*/v1/completions.*"
    )
    with Server(folder, "--prefill", 0) as server:
        check_cold(["chat", "--url", server.url], error, typed="Hello\n")
        curl = next(line for line in server.log.splitlines() if line.startswith("curl "))
        reply = json.loads(subprocess.check_output(["sh", "-c", f"{curl} --silent"]))
        assert reply["usage"]["completion_tokens"] > 0

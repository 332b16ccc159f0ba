"""Programs that tests run, and that `tests/get-tools` installs."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import redis

from tests.support.server import wait_for

VENV = Path(__file__).parents[2] / ".venv"


def tool(name):
    installed = f"{VENV}/tools/bin:{VENV}/tools/valkey/bin"
    if path := shutil.which(name) or shutil.which(name, path=installed):
        return path
    return _give_up(f"{name} is not installed; see tests/get-tools")


def package(name):
    """Each has a folder of its own, where pip does not miss its dependencies."""
    sys.path.append(str(VENV / name))
    if importlib.util.find_spec(name):
        return importlib.import_module(name)
    return _give_up(f"{name} is not installed; `make test` installs it")


def _give_up(reason):
    (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(reason)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class RedisServer:
    """It has a URL before it is started, and keeps it when it is started again."""

    def __init__(self, *arguments, program="redis-server"):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, protocol=2, retry=None)
        self.process = None
        self._folder = tempfile.TemporaryDirectory()
        where = ["--bind", "127.0.0.1", "--port", str(self.port)]
        self._command = [tool(program), *(arguments or ("--save", "")), *where]

    def start(self):
        self.process = subprocess.Popen(
            self._command, stdout=subprocess.DEVNULL, cwd=self._folder.name
        )
        wait_for(self._answers, "Redis")
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def _answers(self):
        assert self.process.poll() is None
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False

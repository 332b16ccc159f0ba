"""`kvrelay gateway`, `prefill` and `decode` as real processes, over a real Redis.

They are forked from a process that has imported torch and transformers, which would otherwise take
seconds of every start. `test_compose.py` starts the same commands cold.
"""

import multiprocessing
import os
import re
import signal
import tempfile
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from kvrelay_cli.launcher.process import ENVIRONMENT
from tests.support import role_process
from tests.support.server import Client, read_metrics, wait_for
from tests.support.tools import RedisServer

PRELOADED = [
    "kvrelay_cli.main",
    "kvrelay_cli.commands.roles",
    "kvrelay.worker.process",
    "kvrelay_decode.engine",
    "kvrelay_gateway.server",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.configuration_llama",
]
WORKER_DEFAULTS = {"DEVICE": "cpu", "LOCAL_PREFILL_TOKENS": 0, "MAX_STEP_TOKENS": 64}


@cache
def forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with patch.dict(os.environ, ENVIRONMENT | {"OMP_NUM_THREADS": "1"}):
        forkserver.ensure_running()
    return context


class Service:
    def __init__(self, arguments, fault, settings, variables=None):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        environment = {f"KVRELAY_{name}": str(value) for name, value in settings.items()}
        environment |= variables or {}
        self._process = forks().Process(
            target=role_process.run,
            args=(list(map(str, arguments)), self._log.name, fault, environment),
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def is_alive(self):
        return self._process.is_alive()

    def find(self, pattern):
        """Waits for the log to match."""

        def search():
            was_alive = self.is_alive
            match = re.search(pattern, self.log)
            assert match or was_alive, self.log
            return match

        return wait_for(search, pattern)

    def send_signal(self, signum):
        if self.is_alive:
            os.kill(self.pid, signum)

    def wait(self):
        """Returns the exit status."""
        self._process.join(60)
        return self._process.exitcode

    def stop(self, signum=signal.SIGTERM):
        self.send_signal(signum)
        return self.wait()

    def kill(self):
        self.stop(signal.SIGKILL)


class Gateway(Service, Client):
    headers: dict = {}  # noqa: RUF012

    @property
    def url(self):
        return self.find(r'listens at (http[^\s"]+)')[1]

    def wait_to_see(self, *workers):
        """Until exactly these are ready."""

        def sees_them():
            assert all(each.is_alive for each in workers), [each.log for each in workers]
            ready = {each["pid"] for each in self.workers() if each["state"] == "ready"}
            return ready == {each.pid for each in workers}

        wait_for(sees_them, "the workers")

    def wait_for_index(self):
        """Until its mirror has as many pages as the idle workers say that they have."""

        def is_current():
            workers = self.workers()
            held = sum(each["pages"]["cached"] for each in workers)
            spilled = (read_metrics(each["metrics_url"]) for each in workers)
            held += sum(each["kvrelay_host_cache_pages"] for each in spilled)
            return self.metrics()["kvrelay_index_pages"] == held

        self.wait_until_idle()
        wait_for(is_current, "the index", timeout=30)


class Worker(Service):
    @property
    def id(self):
        return self.find(r"([\w-]+) listens at")[1]

    @property
    def endpoint(self):
        return self.find(r"listens at (tcp\S+),")[1]

    @property
    def url(self):
        return self.find(r"metrics at (\S+)/metrics")[1]

    def metrics(self):
        return read_metrics(f"{self.url}/metrics")


class Cluster:
    """`settings` are variables for every service, without their KVRELAY_."""

    def __init__(self, model, *, with_redis=True, **settings):
        self.redis = RedisServer()
        self.services = []
        self._model, self._settings = model, settings
        if with_redis:
            self.redis.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for service in self.services:
            service.kill()
        self.redis.__exit__()
        for service in self.services:
            assert "Traceback" not in service.log, service.log

    def gateway(self, *flags, **more):
        return self._start(Gateway, "gateway", ["--port", 0, *flags], **more)

    def prefill(self, *flags, **more):
        return self._start(Worker, "prefill", flags, **more)

    def decode(self, *flags, **more):
        return self._start(Worker, "decode", flags, **more)

    def _start(self, kind, role, flags, model=None, fault=None, variables=None, **settings):
        arguments = [role, model or self._model, "--redis-url", self.redis.url, *flags]
        settings = WORKER_DEFAULTS | self._settings | settings
        self.services.append(kind(arguments, fault, settings, variables))
        return self.services[-1]

"""`kvrelay serve` as a real process, and clients for it."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from kvrelay_cli.commands.check.hand_off import FALLBACK

KVRELAY = (sys.executable, "-m", "kvrelay_cli")
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


def wait_for(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return result


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Client:
    """Of the gateway at `url`."""

    url: str
    headers: dict

    def call(self, path, body=None, headers=None):
        """Returns the status and the JSON. A body of bytes is sent as it is."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = self.headers if headers is None else headers
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers)
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    def ok(self, path, body=None):
        status, reply = self.call(path, body)
        assert status == 200, reply
        return reply

    def complete(self, prompt, count, **fields):
        return self.ok("/v1/completions", {"prompt": prompt, "max_tokens": count} | GREEDY | fields)

    def events(self, path, body):
        """Yields a stream's events as they come, and checks how it ends."""
        data = json.dumps(body | {"stream": True}).encode()
        request = urllib.request.Request(self.url + path, data, self.headers)
        with urllib.request.urlopen(request) as response:
            assert response.headers["Content-Type"] == "text/event-stream"
            for line in filter(bytes.strip, response):
                if line == b"data: [DONE]\n":
                    return
                yield json.loads(line.removeprefix(b"data: "))
        raise AssertionError("the stream ended without [DONE]")

    def stream(self, prompt, count, **fields):
        body = {"prompt": prompt, "max_tokens": count} | GREEDY | fields
        return self.events("/v1/completions", body)

    def session(self):
        connector = aiohttp.TCPConnector(limit=0)
        return aiohttp.ClientSession(self.url, connector=connector, headers=self.headers)

    async def post(self, session, prompt, count, **fields):
        body = {"prompt": prompt, "max_tokens": count} | GREEDY | fields
        async with session.post("/v1/completions", json=body) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    def complete_together(self, prompts, count, **fields):
        async def run():
            async with self.session() as session:
                return await asyncio.gather(
                    *(self.post(session, each, count, **fields) for each in prompts)
                )

        return asyncio.run(run())

    def workers(self, role=None):
        return [each for each in self.ok("/v1/cluster")["workers"] if role in (None, each["role"])]

    def metrics(self):
        return read_metrics(f"{self.url}/metrics", self.headers)

    def wait_until_idle(self):
        def is_idle():
            cluster = self.ok("/v1/cluster")
            workers = cluster["workers"]
            for pages in (each["pages"] for each in workers):
                assert pages["free"] + pages["cached"] + pages["pinned"] == pages["total"]
            busy = [each for each in workers if each["running"] or each["pages"]["pinned"]]
            return not cluster["waiting"] and not busy

        time.sleep(0.5)  # the view may be this old
        wait_for(is_idle, "no pinned pages", timeout=30)


class Server(Client):
    def __init__(self, model, *flags, command=KVRELAY, device="cpu", env=None, key=None, cwd=None):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self._may_fall_back = device != "cuda"  # a `gpu` test is there to use graphs and sharing
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.process = subprocess.Popen(
            [*command, "serve", model, "--port", "0", "--device", device, *map(str, flags)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
        )

    def __enter__(self):
        def url():
            assert self.process.poll() is None, self.log
            return re.search(r"Serving .* at (\S+)", self.log)

        try:
            self.url = wait_for(url, "the server", timeout=400)[1]
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
        assert "Traceback" not in self.log, self.log
        assert self._may_fall_back or FALLBACK not in self.log, self.log

    @cached_property
    def openai(self):
        import openai  # the `gpu` tests run on hosts that lack it

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def children(self):
        """By name, as in "gateway" and "decode-0"."""
        children = filter(is_running, psutil.Process(self.process.pid).children())
        return {child.cmdline()[-1]: child for child in children}


def read_metrics(url, headers=None):
    """By name, or by (name, *labels' values)."""
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers or {})) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        (name, *labels.values()) if labels else name: value
        for family in families
        for name, labels, value, *_ in family.samples
    }


def tokens_of(reply, choice=0):
    return reply["choices"][choice]["token_ids"]


def streamed_tokens(events):
    return [token for event in events for each in event["choices"] for token in each["token_ids"]]


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

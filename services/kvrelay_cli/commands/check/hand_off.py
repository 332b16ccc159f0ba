"""Serves the tiny model, and compares a reply whose prompt was handed off with a local run."""

import json
import os
import random
import re
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from kvrelay.config.worker import WorkerSpec
from kvrelay.errors import StartupError
from kvrelay_cli.commands.check.results import Finding, Job

PROMPT_TOKENS, REPLY_TOKENS = 300, 16
FORWARDED_OPTIONS = (
    *("device", "dtype", "kernels"),
    *("max_total_tokens", "max_step_tokens", "max_running_requests"),
)
# The two runs have batches of other shapes, so their logprobs may differ by rounding.
LOGPROB_TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.2}
FALLBACK = "silences this"  # ends the warning of a worker that goes on without graphs or sharing

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # loopback needs no proxy


def compare_with_local(job: Job) -> Iterator[Finding]:
    spec = job.read_spec()
    prompt = random.Random(0).choices(range(spec.model.vocab_size), k=PROMPT_TOKENS)
    with _serve(spec) as (url, log):
        fallbacks = [line for line in log if FALLBACK in line]
        yield Finding("start-up", "".join(fallbacks).strip() or "no fallback", not fallbacks)

        reply = _complete(url, prompt, max_tokens=REPLY_TOKENS)
        moved = reply["stats"]["transferred_tokens"]
        full_pages = PROMPT_TOKENS - PROMPT_TOKENS % spec.options.page_size
        yield Finding("handed off", f"{moved} of {full_pages} tokens", moved == full_pages)
        yield _describe_route(url)

        # A decode worker computes a prompt itself when it is asked for the prompt's logprobs.
        tokens = prompt + reply["choices"][0]["token_ids"]
        local = _complete(url, tokens, max_tokens=0, echo=True, cache_salt="local")
        yield compare_replies(reply, local, spec.options.dtype)


def compare_replies(reply: Any, local: Any, dtype: str) -> Finding:
    """`local` has scored the prompt and the tokens of `reply`, with no hand-off."""
    ours, theirs = (each["choices"][0]["logprobs"] for each in (reply, local))
    scores = theirs["token_logprobs"][PROMPT_TOKENS:]
    best = [max(each.values()) for each in theirs["top_logprobs"][PROMPT_TOKENS:]]
    drift = max(abs(a - b) for a, b in zip(ours["token_logprobs"], scores, strict=True))
    tolerance = LOGPROB_TOLERANCES[dtype]
    near_tie = 0 if dtype == "float32" else tolerance
    same = sum(top - score <= near_tie for top, score in zip(best, scores, strict=True))
    return Finding(
        "output",
        f"{same} of {REPLY_TOKENS} tokens are the local choice, and logprobs differ by "
        f"{drift:.1e}, of at most {tolerance:g}",
        same == REPLY_TOKENS and drift <= tolerance and not local["stats"]["transferred_tokens"],
    )


def _describe_route(url: str) -> Finding:
    workers = json.loads(_fetch(f"{url}/v1/cluster"))["workers"]
    (metrics_url,) = (each["metrics_url"] for each in workers if each["role"] == "decode")
    families = text_string_to_metric_families(_fetch(metrics_url))
    values = {sample.name: sample.value for family in families for sample in family.samples}
    shared = int(values["kvrelay_outbox_bytes_total"])
    return Finding("route", f"{shared:,} bytes went through shared memory", shared > 0)


@contextmanager
def _serve(spec: WorkerSpec) -> Iterator[tuple[str, list[str]]]:
    """Yields the server's URL, and the lines that it logged while it started."""
    flags = [
        f"--{name.replace('_', '-')}={getattr(spec.options, name)}" for name in FORWARDED_OPTIONS
    ]
    # With one GPU in sight both workers sit on it, and so must share its memory.
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    server = subprocess.Popen(
        [
            sys.executable,
            "-Pm",
            "kvrelay_cli.exit_with_parent",
            "serve",
            spec.folder,
            "--port=0",
            *flags,
        ],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu},
        text=True,
        errors="replace",
    )
    try:
        log: list[str] = []
        for line in server.stdout or ():
            if banner := re.match(r"Serving .* at (\S+)", line):
                break
            log.append(line)
            print(line, end="")
        else:
            raise StartupError(f"the server did not start: {''.join(log[-1:]).strip()}")
        yield banner[1], log
    finally:
        print(server.communicate()[0], end="")  # it stops when its input is closed


def _complete(url: str, prompt: list[int], **fields: object) -> Any:
    greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 1}
    return json.loads(_fetch(f"{url}/v1/completions", {"prompt": prompt, **greedy, **fields}))


def _fetch(url: str, body: object = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with _opener.open(request) as response:
        return str(response.read().decode())

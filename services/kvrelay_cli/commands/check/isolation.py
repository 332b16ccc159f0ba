"""Runs a stage in a process of its own, so that a crash or a hang ends only that stage.

After an illegal address every CUDA call in a process fails, so catching errors would not do.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from kvrelay_cli.commands.check.results import Ending, Finding, Job, StageResult
from kvrelay_cli.launcher.process import ENVIRONMENT

KEPT_OUTPUT_CHARACTERS = 8000
EXIT_GRACE_SECONDS = 10.0


class Stage(NamedTuple):
    """`function` is `module:name`. It takes the job and `arguments`, and yields findings."""

    name: str
    function: str
    remedy: str
    arguments: tuple[str, ...] = ()


def run_stage(stage: Stage, job: Job, timeout: float) -> StageResult:
    started = time.monotonic()
    with tempfile.TemporaryFile() as messages, tempfile.TemporaryFile() as output:
        status = _run_process(stage, job, timeout, messages, output)
        messages.seek(0)
        output.seek(0)
        decoder = msgspec.json.Decoder(Finding | Ending)
        reported = [decoder.decode(line) for line in messages if line.endswith(b"\n")]
        printed = output.read().decode(errors="replace")[-KEPT_OUTPUT_CHARACTERS:]

    findings = [each for each in reported if isinstance(each, Finding)]
    endings = [each for each in reported if isinstance(each, Ending)]
    ending = endings[0] if status == 0 and endings else Ending("failed", _cause(status, timeout))
    seconds = round(time.monotonic() - started, 1)
    if ending.status != "failed":
        return StageResult(stage.name, ending.status, seconds, findings, ending.reason)
    remedy = stage.remedy
    if status is None:
        remedy = f"on a slow or busy machine, raise --stage-timeout-seconds; otherwise {remedy}"
    return StageResult(stage.name, "failed", seconds, findings, ending.reason, remedy, printed)


def _run_process(
    stage: Stage, job: Job, timeout: float, messages: IO[bytes], output: IO[bytes]
) -> int | None:
    """Returns the exit status, or None if the deadline passed."""
    # The user's other settings, such as KVRELAY_PREFILL=0, must not change what is tested.
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("KVRELAY_")}
    encoded_job = msgspec.json.encode(job).decode()
    arguments = str(messages.fileno()), encoded_job, stage.function, *stage.arguments
    process = subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "kvrelay_cli.commands.check.stage", *arguments],
        stdin=subprocess.PIPE,  # the stage ends itself when this closes, as it does if we die
        stdout=output,
        stderr=output,
        env=ENVIRONMENT | inherited,
        pass_fds=[messages.fileno()],
        start_new_session=True,
    )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        _kill_all(process)


def _kill_all(stage: subprocess.Popen[bytes]) -> None:
    # A server's processes have sessions of their own, so the stage's group does not hold them.
    for pid in _descendants(stage.pid) if stage.returncode is None else ():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.killpg(stage.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot die
        stage.communicate(timeout=EXIT_GRACE_SECONDS)


def _descendants(ancestor: int) -> list[int]:
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # the process has ended meanwhile
            _state, parent, *_ = stat.read_bytes().rpartition(b")")[2].split()
            children[int(parent)].append(int(stat.parent.name))
    found = [ancestor]
    for pid in found:
        found += children[pid]
    return found[1:]


def _cause(status: int | None, timeout: float) -> str:
    if status is None:
        return f"it did not end within {timeout:g} s"
    if status < 0:
        return f"its process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"its process exited early, with status {status}"

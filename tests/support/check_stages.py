"""Stages for `kvrelay check` that go wrong in each way. Each takes the job and a path."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

from kvrelay_cli.commands.check.results import Finding, NotApplicableError


def choose_nothing(job):
    job.spec_file.touch()
    yield Finding("testing", "nothing")


def crashes(job, path):
    yield Finding("before the crash", "all is well")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


def exits(job, path):
    os._exit(0)


def raises(job, path):
    raise ValueError("no good\nand more advice")


def is_wrong(job, path):
    yield Finding("sum", "2 + 2 = 5", passed=False)
    yield Finding("product", "2 * 2 = 4")


def does_not_apply(job, path):
    raise NotApplicableError("there is nothing to test")


def reads_the_report(job, path):
    report = json.loads(Path(path).read_text())
    yield Finding("so far", f"{len(report['stages'])} stages, and passed is {report['passed']}")


def hangs(job, path):
    """Its child has a session of its own, as a server's workers have."""
    sleep = sys.executable, "-c", "import time; time.sleep(600)"
    child = subprocess.Popen(sleep, start_new_session=True)
    (unfinished := Path(f"{path}.partial")).write_text(json.dumps([os.getpid(), child.pid]))
    unfinished.rename(path)
    child.wait()

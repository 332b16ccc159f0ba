"""`kvrelay check` on CPU, and with stages that go wrong. tests/gpu has it on the fake device."""

import json
import math
import os
import re
import signal
import subprocess
from pathlib import Path

import msgspec
import psutil
import pytest
import torch

from kvrelay.options import EngineOptions
from kvrelay_cli.commands.bench.kernels_cases import FAMILIES
from kvrelay_cli.commands.check import command, kernels
from kvrelay_cli.commands.check.command import CheckOptions, check
from kvrelay_cli.commands.check.compare import judge, relative_error
from kvrelay_cli.commands.check.hand_off import PROMPT_TOKENS, REPLY_TOKENS, compare_replies
from kvrelay_cli.commands.check.isolation import Stage, run_stage
from kvrelay_cli.commands.check.machine import describe
from kvrelay_cli.commands.check.results import Job, NotApplicableError
from kvrelay_cli.main import make_parser
from kvrelay_kernels import Kernels, cpu, reference
from tests.support.engines import make_spec
from tests.support.server import KVRELAY, is_running, wait_for

STAGES = "tests.support.check_stages"


@pytest.fixture(autouse=True)
def _stages_can_be_imported(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))


@pytest.fixture
def job(llama, tmp_path):
    """As the first stage would leave it."""
    job = Job(str(tmp_path), EngineOptions())
    spec = make_spec(llama.folder, dtype="float32", kernels="cpu")
    job.spec_file.write_bytes(msgspec.json.encode(spec))
    return job


def have_ended(pids):
    return not any(is_running(psutil.Process(pid)) for pid in pids if psutil.pid_exists(pid))


@pytest.mark.slow
def test_this_machine_passes_on_cpu(tmp_path):
    settings = {"KVRELAY_PREFILL": "0", "KVRELAY_DEVICE": "cpu", "TMPDIR": str(tmp_path)}
    run = subprocess.run(
        [*KVRELAY, "check", "--json", tmp_path / "check.json"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert cpu.describe() in run.stdout
    report = json.loads((tmp_path / "check.json").read_text())
    stages = {stage["name"]: stage for stage in report["stages"]}
    assert report["passed"]
    assert stages.pop("CUDA graphs")["status"] == "skipped"
    assert all(stage["status"] == "passed" and stage["findings"] for stage in stages.values())
    assert stages["hand-off"]["findings"][1]["detail"] == "288 of 288 tokens"
    assert not list(tmp_path.glob("kvrelay-check-*"))


def test_one_run_reports_every_failure_and_saves_as_it_goes(tmp_path, monkeypatch, capsys):
    saved = tmp_path / "check.json"
    monkeypatch.setattr(command, "MACHINE", Stage("machine", f"{STAGES}:choose_nothing", ""))
    names = "crashes", "exits", "raises", "is_wrong", "does_not_apply", "reads_the_report"
    stages = [Stage(name, f"{STAGES}:{name}", f"mend {name}", (str(saved),)) for name in names]
    assert not check(EngineOptions(), CheckOptions(json=str(saved)), stages)

    report = json.loads(saved.read_text())
    assert report["passed"] is False
    assert [(each["status"], each["reason"], each["remedy"]) for each in report["stages"][1:]] == [
        ("failed", "its process was ended by signal 11 (Segmentation fault)", "mend crashes"),
        ("failed", "its process exited early, with status 0", "mend exits"),
        ("failed", "ValueError: no good", "mend raises"),
        ("failed", "1 of its 2 checks failed", "mend is_wrong"),
        ("skipped", "there is nothing to test", ""),
        ("passed", "", ""),
    ]
    assert report["stages"][1]["findings"][0]["name"] == "before the crash"
    assert report["stages"][-1]["findings"][0]["detail"] == "6 stages, and passed is None"
    printed = capsys.readouterr().out
    assert "in crashes" in printed  # the Python call that led to it
    assert "sum: 2 + 2 = 5 (FAILED)" in printed
    assert printed.endswith("Failed: crashes, exits, raises, is_wrong.\n")


def test_a_stage_that_hangs_is_ended_with_all_that_it_started(job, tmp_path, monkeypatch):
    pids = tmp_path / "pids"
    wait = subprocess.Popen.wait

    def wait_once_it_hangs(process, timeout=None):
        wait_for(pids.exists, "the stage")
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_once_it_hangs)
    result = run_stage(Stage("hangs", f"{STAGES}:hangs", "mend it", (str(pids),)), job, 0.1)
    assert (result.status, result.reason) == ("failed", "it did not end within 0.1 s")
    assert re.search("--stage-timeout-seconds.*mend it", result.remedy)
    wait_for(lambda: have_ended(json.loads(pids.read_text())), "their end", timeout=10)


def test_a_stage_ends_when_the_check_is_killed(tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*KVRELAY, "check"], env=env) as process:
        (stage,) = wait_for(psutil.Process(process.pid).children, "the first stage")
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: not is_running(stage), "its end", timeout=60)
    assert not list(tmp_path.glob("*/worker.json"))


def test_later_stages_are_skipped_when_no_device_can_be_chosen(monkeypatch, capsys):
    monkeypatch.setattr(command, "MACHINE", Stage("machine", f"{STAGES}:raises", "", ("",)))
    assert not check(EngineOptions(), CheckOptions())
    assert capsys.readouterr().out.count("no device could be chosen") == len(command.STAGES)


def test_a_bad_path_fails_before_any_work(tmp_path):
    run = subprocess.run([*KVRELAY, "check", "--json", tmp_path], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (2, "")
    assert "--json: cannot write" in run.stderr


def test_no_compiler_is_a_failure_with_a_remedy_and_nothing_is_compared(tmp_path, monkeypatch):
    def refuse():
        raise cpu.BuildError("no C compiler found")

    monkeypatch.setattr(cpu, "native", refuse)
    job = Job(str(tmp_path), EngineOptions(device="cpu"))
    (failure,) = (finding for finding in describe(job) if not finding.passed)
    assert failure.detail.startswith("no C compiler found; install gcc or clang")
    with pytest.raises(NotApplicableError, match="they are the reference"):
        next(kernels.compare_with_reference(job, "layers"))


def test_every_op_is_compared(job, monkeypatch):
    called = set()

    def record(both, op, *_):
        called.add(op)
        both.errors.append(0.0)
        return [None]

    monkeypatch.setattr(kernels.SideBySide, "_compare", record)
    assert set(command.KERNEL_FAMILIES) == set(FAMILIES)
    for family in FAMILIES:
        list(kernels.compare_with_reference(job, family))
    reached_through_linear = {"lay_out", "quantized_matmul"}
    ops = {name for name in vars(Kernels) if name[0] != "_"} - {"new_pool"}  # it computes nothing
    assert called == ops - reached_through_linear


@pytest.mark.parametrize("wrong", [1.01, math.nan])
def test_a_kernel_that_stores_one_wrong_key_fails(job, monkeypatch, wrong):
    def rope_and_store(qkv, kv, batch, *rest):
        queries = reference.rope_and_store(qkv, kv, batch, *rest)
        kv[0].flatten(0, 1)[batch.slots[-1], 0] *= wrong
        return queries

    monkeypatch.setattr(cpu, "rope_and_store", rope_and_store)
    for finding in kernels.compare_with_reference(job, "layers"):
        assert finding.passed != finding.name.startswith("rope_and_store")


def test_another_token_or_mask_is_an_error():
    masked = torch.tensor([[1.0, -math.inf]])
    assert judge("same", [relative_error(masked, masked.clone())], 0.1).passed
    for wrong, right in [(masked.flip(1), masked), (torch.tensor([1000]), torch.tensor([1001]))]:
        assert not judge("other", [0.0, relative_error(wrong, right)], 0.1).passed


@pytest.mark.parametrize(
    ("dtype", "drift", "lead", "moved", "passed"),
    [
        ("float32", 1e-5, 0, 0, True),
        ("float32", 0.01, 0, 0, False),
        ("float32", 0, 1e-5, 0, False),
        ("float32", 0, 0, 16, False),
        ("bfloat16", 0.05, 0.05, 0, True),
        ("bfloat16", 0, 0.5, 0, False),
    ],
)
def test_a_reply_must_be_the_local_one(dtype, drift, lead, moved, passed):
    """`lead` is how far another token is ahead locally, and `moved` what the local run fetched."""
    scores = [-1.0] * (PROMPT_TOKENS + REPLY_TOKENS)
    tops = [{"ours": score, "other": score - 1} for score in scores]
    tops[-1]["other"] = -1.0 + lead
    reply = {"choices": [{"logprobs": {"token_logprobs": [-1.0 + drift] * REPLY_TOKENS}}]}
    local = {
        "choices": [{"logprobs": {"token_logprobs": scores, "top_logprobs": tops}}],
        "stats": {"transferred_tokens": moved},
    }
    assert compare_replies(reply, local, dtype).passed == passed


def test_the_manual_lists_the_flags(capsys, pytestconfig):
    with pytest.raises(SystemExit):
        make_parser().parse_args(["check", "--help"])
    flags = set(re.findall(r"--[a-z][a-z-]+", capsys.readouterr().out)) - {"--help"}
    manual = Path(pytestconfig.rootpath, "docs/check.md").read_text().split("## Flags")[1]
    assert set(re.findall(r"--[a-z][a-z-]+", manual.split("\n## ")[0])) == flags

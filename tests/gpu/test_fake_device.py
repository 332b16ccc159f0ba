"""Runs the `gpu` tests of graphs, streams and sharing on the fake device, with no GPU.

The device patches torch for a whole process, so each test here starts another.
"""

import json
import re
import subprocess
import sys

import pytest

from kvrelay.options import EngineOptions
from kvrelay_cli.commands.check.command import STAGES, CheckOptions, check

# These repeat another test's path on the host. `python -m tests.gpu.run --fake` runs them too.
REPEATS = (
    "float32_tokens and not llama3 and not mixtral",
    "bfloat16",
    "padded_graphs and not 5",
    "on_a_gpu_in_graphs",
    "forced_runs and ngram",
    "other_arrangements",
)


def test_the_gpu_tests_pass_and_planted_faults_are_caught(fake_gpu, pytestconfig, tmp_path):
    tests = pytestconfig.rootpath / "tests"
    files = [
        file
        for file in sorted(tests.glob("*/test_*.py"))
        if re.search(r"pytest\.mark\.gpu", file.read_text()) and file.parent.name != "kernels"
    ]
    selection = "-m", "gpu and not real_gpu", "-k", " and ".join(f"not ({k})" for k in REPEATS)
    options = "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            *selection,
            *options,
            tests / "gpu/planted_faults.py",
            *files,
        ],
        env=fake_gpu,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout.splitlines()[-1]


@pytest.mark.slow
def test_a_tiny_model_is_served_with_graphs_and_shared_memory(fake_gpu, monkeypatch, tmp_path):
    for name, value in fake_gpu.items():
        monkeypatch.setenv(name, value)
    # The fake device's kernels are the reference ops, so one group shows all that they can.
    stages = [each for each in STAGES if each.arguments in ((), ("sampling",))]
    saved = tmp_path / "check.json"
    assert check(EngineOptions(dtype="float32"), CheckOptions(json=str(saved)), stages)

    results = json.loads(saved.read_text())["stages"]
    assert [each["status"] for each in results] == ["passed"] * 5
    findings = {each["name"]: each["detail"] for stage in results for each in stage["findings"]}
    assert findings["testing"] == "--device cuda --dtype float32 --kernels triton"
    assert findings["GPU 0"].startswith("Fake GPU, sm_90")
    assert findings["handed off"] == "256 of 256 tokens"

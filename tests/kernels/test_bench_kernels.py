import argparse
import json
from dataclasses import replace

import pytest
import torch

from kvrelay.errors import StartupError
from kvrelay_cli.commands.bench import kernels, kernels_report, kernels_sweep, kernels_timing
from kvrelay_cli.commands.bench.kernels_cases import FAMILIES, Step, attention
from kvrelay_kernels import load_kernels
from kvrelay_kernels.triton_ops.tile_table import Tuning, Tunings

TINY = "--heads", "2", "--kv-heads", "1", "--head-dim", "16"


def bench(*words):
    parser = argparse.ArgumentParser()
    kernels.add_arguments(parser)
    kernels.run(parser.parse_args(map(str, words)))


@pytest.fixture(autouse=True)
def _few_calls(monkeypatch):
    monkeypatch.setattr(kernels_timing, "CPU_SECONDS", 0)
    monkeypatch.setattr(kernels_timing, "MIN_CPU_CALLS", 1)


def test_every_kernel_is_timed_beside_its_peer_and_saved(device, tmp_path, capsys):
    bench(*TINY, "--kv-cache-dtype", "fp8", "--json", tmp_path / "out.json")
    saved, printed = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out
    assert tuple(FAMILIES) == kernels.KERNELS
    assert (saved["heads"], saved["kv_dtype"]) == (2, "float8_e4m3fn")
    assert {row["kernel"].partition(",")[0] for row in saved["rows"]} == {
        "paged_attention",
        "add_rms_norm",
        "rope_and_store",
        "silu_and_multiply",
        "gather_pages",
        "sample",
        "linear",
        "quantized_matmul",
        "mix_experts",
    }
    assert saved["failures"] == []
    for row in saved["rows"]:
        assert min(row["microseconds"], row["peer_microseconds"], row["share_of_limit"]) > 0
        assert 0 <= row["error"] < (1e-4 if device == "cpu" else 2e-2)
        assert f"{row['kernel']:32}{row['shape']}" in printed
    # The reference against itself would have no error at all.
    assert any(row["error"] > 0 for row in saved["rows"])
    peers = {row["peer"] for row in saved["rows"] if row["kernel"] == "paged_attention"}
    assert peers <= {"dense SDPA, flash", *["dense SDPA, cudnn"] * (device == "cuda")}


def raise_error(result):
    raise RuntimeError("an illegal address")


@pytest.mark.parametrize(
    ("family", "op", "spoil", "error", "cause"),
    [
        ("attention", "paged_attention", lambda out: out * 1.1, pytest.approx(0.1, 0.1), "allowed"),
        ("attention", "paged_attention", lambda out: out * torch.nan, "nan", "is nan"),
        ("attention", "paged_attention", raise_error, None, "RuntimeError: an illegal address"),
        ("sampling", "sample", lambda tokens: tokens + 1, 1.0, "allowed"),
    ],
)
def test_a_wrong_kernel_fails_the_run_and_the_other_rows_are_kept(
    device, family, op, spoil, error, cause, tmp_path, monkeypatch
):
    ops, path = load_kernels("triton" if device == "cuda" else "cpu"), tmp_path / "out.json"
    right, first_inputs, saved_meanwhile = getattr(ops, op), [], []

    def wrong_in_the_first_case(x, *others):
        first_inputs[:] = first_inputs or [x]
        if x is first_inputs[0]:
            return spoil(right(x, *others))
        saved_meanwhile.append(path.read_text())
        return right(x, *others)

    monkeypatch.setattr(ops, op, wrong_in_the_first_case)
    steps = ["--step", "1x1x20", "--step", "2x1x20"] if family == "attention" else []
    with pytest.raises(SystemExit, match=f"1 failed:\nFAILED {op}.*{cause}"):
        bench(*TINY, "--only", family, *steps, "--json", path)
    saved = json.loads(path.read_text())
    assert len(saved["failures"]) == 1
    assert json.loads(saved_meanwhile[0])["failures"] == saved["failures"]
    assert saved["rows"][-1]["error"] < 2e-2
    assert [row["error"] for row in saved["rows"][:-1]][:1] == ([] if error is None else [error])


def test_a_shared_prefix_counts_once_towards_the_limit():
    steps = Step(4, 1, 100), Step(4, 1, 100, 2, 64), Step(1, 4, 4)
    alone, shared, prompt = attention(replace(kernels_report.CPU_SETUP, steps=steps))
    assert alone.num_bytes - shared.num_bytes == 2 * 64 * (2 * 3 * 64 * 4)
    assert alone.flops == shared.flops == 4 * 100 * (4 * 9 * 64)
    assert prompt.flops == (1 + 2 + 3 + 4) * (4 * 9 * 64)


def test_a_sweep_prints_the_fastest_tiles_as_a_row_of_the_table(device, monkeypatch):
    candidates = {"short": [Tuning(16, 4, 2)], "long": [Tuning(16, 4, 2)]}
    monkeypatch.setattr(kernels_sweep, "CANDIDATES", candidates)
    setup = replace(
        kernels_report.CPU_SETUP,
        device=torch.device(device),
        heads=2,
        kv_heads=1,
        head_dim=16,
        steps=(Step(1, 1, 20), Step(1, 10, 20)),
    )
    trials = list(kernels_sweep.sweep(setup, [16]))
    assert [list(trial.microseconds) for trial in trials] == [["1x1x20"]] * 2 + [["1x10x20"]] * 2
    row = kernels_sweep.describe_best(setup, trials).splitlines()[-1]
    ((key, tunings),) = eval(f"{{{row}}}", {"Tuning": Tuning, "Tunings": Tunings}).items()
    assert key[1:] == (4, 64)
    fastest = [min(pair, key=lambda trial: trial.mean) for pair in (trials[:2], trials[2:])]
    assert list(tunings) == [trial.tuning for trial in fastest]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--step", "8x1"], "is not like"),
        (["--step", "1x9x8"], "at least one query"),
        (["--step", "2x1x64/1x64"], "must hold the prefix"),
        (["--step", "2x1x64/3x16"], "each group needs a sequence"),
        (["--step", "99999x1x99999"], "keys in all"),
        (["--page-size", "0"], "from 1 to 256"),
    ],
)
def test_a_bad_value_is_named(words, cause, capsys):
    with pytest.raises(SystemExit):
        bench(*words)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--heads", 7, "--kv-heads", 2], "no multiple of --kv-heads 2"),
        (["--head-dim", 63], "is odd"),
        (["--sweep", "--only", "layers"], "takes no --only"),
        (["--step", "1x1x1", "--only", "layers"], "leaves out"),
        (["--json", "."], "cannot write"),
        pytest.param(["--sweep"], "finds no GPU", marks=pytest.mark.interpreter),
    ],
)
def test_flags_that_cannot_work_are_refused(words, cause):
    with pytest.raises(StartupError, match=cause):
        bench(*words)

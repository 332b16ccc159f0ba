"""Runs the stages in turn, and prints and saves each result as soon as it is known."""

import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Struct

from kvrelay import __version__
from kvrelay.errors import StartupError
from kvrelay.options import EngineOptions, Seconds, flag
from kvrelay_cli.commands.check.isolation import Stage, run_stage
from kvrelay_cli.commands.check.results import Job, Report, StageResult

KERNEL_FAMILIES = "attention", "layers", "pages", "sampling", "matmul", "experts"
MACHINE = Stage(
    "machine",
    "kvrelay_cli.commands.check.machine:describe",
    "fix what is named above, or choose another --device or --kernels",
)
STAGES = (
    *(
        Stage(
            f"kernels: {family}",
            "kvrelay_cli.commands.check.kernels:compare_with_reference",
            "serve with --kernels torch, and report this with the file from --json",
            (family,),
        )
        for family in KERNEL_FAMILIES
    ),
    Stage(
        "CUDA graphs",
        "kvrelay_cli.commands.check.graphs:compare_with_eager",
        "serve with --no-cuda-graphs",
    ),
    Stage(
        "shared memory",
        "kvrelay_cli.commands.check.sharing:exchange_blocks",
        "serve with --no-share-memory",
    ),
    Stage(
        "hand-off",
        "kvrelay_cli.commands.check.hand_off:compare_with_local",
        "apply any remedy above first; otherwise serve with --kv-transfer frames, or --prefill 0",
    ),
)
INDENT = " " * 4
SHOWN_OUTPUT_LINES = 12


class CheckOptions(Struct, frozen=True, kw_only=True):
    """The check"""

    json: Annotated[str | None, flag("save the results to this file, after each stage")] = None
    stage_timeout_seconds: Annotated[
        Seconds, flag("a stage that takes longer than this is ended, and fails")
    ] = 300.0


def check(engine: EngineOptions, options: CheckOptions, stages: Sequence[Stage] = STAGES) -> bool:
    """Returns whether no stage failed. `stages` run after the one that describes the machine."""
    report = Report(__version__)
    _save(report, options.json)  # so that a bad path fails before any work
    with tempfile.TemporaryDirectory(prefix="kvrelay-check-") as folder:
        job = Job(folder, engine)
        for stage in (MACHINE, *stages):
            print(f"{stage.name:20}", end="", flush=True)
            if stage is MACHINE or job.spec_file.exists():
                result = run_stage(stage, job, options.stage_timeout_seconds)
            else:
                result = StageResult(stage.name, "skipped", reason="no device could be chosen")
            report.stages.append(result)
            _save(report, options.json)
            print(_describe(result, shows_all=stage is MACHINE), flush=True)

    failed = [result.name for result in report.stages if result.status == "failed"]
    report.passed = not failed
    _save(report, options.json)
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nEvery stage that applies passed.")
    return report.passed


def _describe(result: StageResult, *, shows_all: bool) -> str:
    if result.status == "skipped":
        return f"skipped, since {result.reason}"
    lines = [
        f"{finding.name}: {finding.detail}{'' if finding.passed else ' (FAILED)'}"
        for finding in result.findings
        if shows_all or not finding.passed
    ]
    if result.status == "failed":
        lines += [f"| {line}" for line in result.output.splitlines()[-SHOWN_OUTPUT_LINES:]]
        lines += [f"cause: {result.reason}", f"remedy: {result.remedy}"]
    headline = f"{'passed' if result.status == 'passed' else 'FAILED'} in {result.seconds:.1f} s"
    return "\n".join([headline, *(textwrap.indent(line, INDENT) for line in lines)])


def _save(report: Report, path: str | None) -> None:
    if path is None:
        return
    try:
        Path(path).expanduser().write_bytes(
            msgspec.json.format(msgspec.json.encode(report)) + b"\n"
        )
    except OSError as error:
        raise StartupError(f"--json: cannot write {path}: {error.strerror}") from error

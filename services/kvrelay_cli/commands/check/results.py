"""What a stage is given, what it reports, and the file that `--json` saves."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from kvrelay.config.worker import WorkerSpec
from kvrelay.options import EngineOptions

Status = Literal["passed", "failed", "skipped"]


class NotApplicableError(Exception):
    """A stage has nothing to test on this machine, which is not a failure."""


class Job(Struct, frozen=True):
    """Every stage of a run gets the same folder, in which the first one writes the model."""

    folder: str
    options: EngineOptions  # as the user gave them

    @property
    def spec_file(self) -> Path:
        return Path(self.folder, "worker.json")

    def read_spec(self) -> WorkerSpec:
        """Returns a worker of that model. Its device, dtype and kernels are never `auto`."""
        return msgspec.json.decode(self.spec_file.read_bytes(), type=WorkerSpec)


class Finding(Struct, frozen=True, tag=True):
    name: str
    detail: str
    passed: bool = True


class Ending(Struct, frozen=True, tag=True):
    """A stage's process writes this last, so a process that wrote none has crashed or hung."""

    status: Status
    reason: str = ""


class StageResult(Struct, frozen=True):
    name: str
    status: Status
    seconds: float = 0.0
    findings: list[Finding] = []
    reason: str = ""  # why it failed or was skipped
    remedy: str = ""
    output: str = ""  # the end of what a failed stage printed


class Report(Struct):
    version: str
    passed: bool | None = None  # None until every stage has ended
    stages: list[StageResult] = []

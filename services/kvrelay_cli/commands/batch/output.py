"""The output file, which is also the only record of which lines are done."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from kvrelay.errors import StartupError
from kvrelay_cli.commands.batch.index import Index
from kvrelay_cli.commands.batch.lines import Line

_ROW_START = b'{"id":"'


class Response(Struct):
    status_code: int
    request_id: str | None
    body: Any


class _Row(Struct):
    id: str
    error: dict[str, Any] | None


@contextmanager
def open_output(path: Path, source: Path) -> Iterator[BinaryIO]:
    """The kernel drops the lock when the process ends, so a crash leaves none behind."""
    if path.exists() and not path.is_file():
        raise StartupError(f"--output {path} must be a regular file, since a resume reads it")
    if path.exists() and path.samefile(source):
        raise StartupError(f"--output {path} is the input; name another file")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise StartupError(f"another run is writing to {path}; wait for it to end") from error
        yield file
        os.fsync(file.fileno())


class Output:
    def __init__(self, file: BinaryIO, index: Index) -> None:
        """Marks the lines that have rows as done. Nothing is written until every row is checked."""
        self._file = file
        self.rows = self.failed = 0
        file.seek(0)
        raw = b"\n"
        for number, raw in enumerate(file, 1):
            if raw.isspace():
                continue
            row = _read_row(raw)
            if row and index.mark_done(row.id):
                self.rows += 1
                self.failed += row.error is not None
            elif not row and _is_torn(raw, index):
                file.truncate(file.tell() - len(raw))
                return
            else:
                raise StartupError(
                    f"{file.name} holds something else: its line {number} is not a result of this "
                    "input with this --model, or repeats one; name another --output"
                )
        if not raw.endswith(b"\n"):
            self._append(b"\n")

    def write(
        self, line: Line, response: Response | None, code: str = "", problem: str | None = None
    ) -> None:
        error = None
        if problem is not None:
            error = {"code": code, "message": f"line {line.number}: {problem}", "line": line.number}
        row = {"id": line.row_id, "custom_id": line.custom_id, "response": response, "error": error}
        self._append(msgspec.json.encode(row) + b"\n")
        self.rows += 1
        self.failed += error is not None

    def _append(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()


def _read_row(raw: bytes) -> _Row | None:
    try:
        return msgspec.json.decode(raw.decode("utf-8-sig"), type=_Row)
    except (ValueError, RecursionError):
        return None


def _is_torn(raw: bytes, index: Index) -> bool:
    """A torn line is the file's last, and as far as it goes, is the start of one of its rows."""
    start, rest = raw[: len(_ROW_START)], raw[len(_ROW_START) :]
    row_id = rest.partition(b'"')[0].decode(errors="replace")
    is_cut = not raw.endswith(b"\n")
    return is_cut and _ROW_START.startswith(start) and index.has_row_id_beginning(row_id)

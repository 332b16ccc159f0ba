"""Temporary files, by which a process hands data to its children."""

import tempfile
from typing import IO

from kvrelay.errors import StartupError


def temporary_file(content: bytes) -> IO[bytes]:
    """Returns a file that has no name, and holds `content`."""
    try:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        with open(file.fileno(), "wb", closefd=False) as writer:
            writer.write(content)
    except OSError as error:
        raise StartupError(
            f"cannot write a temporary file: {error.strerror}; free some space in "
            f"{tempfile.tempdir or 'TMPDIR'}, or set TMPDIR"
        ) from error
    return file

"""Reads a request trace in Mooncake's format: one JSON object on each line."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from kvrelay.errors import StartupError
from kvrelay_cli.terminal import one_line

BLOCK_TOKENS = 512


class Line(msgspec.Struct):
    timestamp: Annotated[float, Meta(ge=0, le=10**15)]  # ms
    input_length: Annotated[int, Meta(ge=1, le=2**24)]
    output_length: Annotated[int, Meta(ge=0, le=2**24)]
    hash_ids: list[int]  # equal ids mean an equal prefix, to the end of that block


_LINES = msgspec.json.Decoder(Line, strict=False)  # data frames write 5 as 5.0


def read_trace(path: Path) -> list[Line]:
    """Returns the requests in order of arrival, with the first at time 0."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            lines = [
                _parse(text, f"{path}, line {number}")
                for number, text in enumerate(file, 1)
                if text.strip()
            ]
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 text; unpack it, or save it as UTF-8") from error
    if not lines:
        raise StartupError(f"{path} holds no requests")
    lines.sort(key=lambda line: line.timestamp)
    start = lines[0].timestamp
    for line in lines:
        line.timestamp -= start
    return lines


def _parse(text: str, where: str) -> Line:
    try:
        line = _LINES.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        fields = ", ".join(Line.__struct_fields__)
        raise StartupError(
            f"{where}: {one_line(str(error))}; each line must be a JSON object with {fields}"
        ) from error
    if len(line.hash_ids) > math.ceil(line.input_length / BLOCK_TOKENS):
        raise StartupError(
            f"{where}: {len(line.hash_ids)} hash_ids are too many for {line.input_length} tokens; "
            f"each must stand for {BLOCK_TOKENS}"
        )
    return line

"""Reads the input, and makes each line a request or says what is wrong with it."""

import codecs
import hashlib
import itertools
from collections.abc import Iterator
from io import BufferedReader
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from kvrelay.errors import StartupError
from kvrelay_cli.commands.batch.prefix import prefix_key

MAX_LINE_BYTES = 2**25
MAX_BRACKETS = 2**20  # each costs far more memory than its byte
MAX_DEPTH = 200
ROW_ID_PREFIX = "batch_req_"


class Line(NamedTuple):
    """`row_id` is a hash of what the line asks, so that a row shows which line it answers."""

    number: int
    row_id: str
    custom_id: str | None
    problem: str | None = None
    url: str = ""
    key: bytes = b""
    body: bytes = b""


class _Request(Struct):
    custom_id: str
    url: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"]
    body: dict[str, Any]
    method: Literal["POST"] = "POST"


def read_lines(file: BufferedReader, model: str | None) -> Iterator[Line]:
    """Blank lines are counted, so that numbers are an editor's. `model` replaces each body's."""
    if file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise StartupError(f"{file.name} is in UTF-16, and JSONL must be in UTF-8; save it as that")
    for number in itertools.count(1):
        if not (raw := file.readline(MAX_LINE_BYTES + len(b"\r\n"))):
            return
        if len(raw.rstrip(b"\r\n")) > MAX_LINE_BYTES:
            while raw and not raw.endswith(b"\n"):
                raw = file.readline(MAX_LINE_BYTES)
            yield bad_line(number, None, f"it is longer than the limit of {MAX_LINE_BYTES} bytes")
        elif raw := raw.removeprefix(codecs.BOM_UTF8).strip():
            yield _parse(number, raw, model)


def bad_line(number: int, custom_id: str | None, problem: str) -> Line:
    return Line(number, _row_id(number, custom_id, problem), custom_id, problem)


def _parse(number: int, raw: bytes, model: str | None) -> Line:
    document = None
    try:
        document = _decode(raw)
        request = msgspec.convert(document, _Request)
    except ValueError as error:
        custom_id = document.get("custom_id") if isinstance(document, dict) else None
        return bad_line(number, custom_id if isinstance(custom_id, str) else None, str(error)[:300])
    # A row holds a whole reply, so none is streamed.
    body = {k: v for k, v in request.body.items() if k not in ("stream", "stream_options")}
    if model:
        body["model"] = model
    return Line(
        number,
        _row_id(request.custom_id, request.url, body),
        request.custom_id,
        url=request.url,
        key=prefix_key(body),
        body=msgspec.json.encode(body),
    )


def _decode(raw: bytes) -> Any:
    too_deep = f"it is nested deeper than the limit of {MAX_DEPTH}"
    if (brackets := raw.count(b"[") + raw.count(b"{")) > MAX_BRACKETS:
        raise ValueError(f"it has more opening brackets than the limit of {MAX_BRACKETS}")
    try:
        document = msgspec.json.decode(raw.decode())
    except RecursionError as error:
        raise ValueError(too_deep) from error
    if brackets > MAX_DEPTH and _depth(document) > MAX_DEPTH:
        raise ValueError(too_deep)
    return document


def _depth(document: object) -> int:
    depth, level = 0, [document]
    while nested := [each for each in level if isinstance(each, (dict, list))]:
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth


def _row_id(*parts: object) -> str:
    digest = hashlib.blake2b(msgspec.json.encode(parts, order="sorted"), digest_size=16)
    return ROW_ID_PREFIX + digest.hexdigest()

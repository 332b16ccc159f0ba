"""Finds tool calls in a reply as it streams. How the text is cut into pieces changes nothing.

Hermes, Qwen   <tool_call>\\n{"name": "f", "arguments": {...}}\\n</tool_call>, after any text
Llama 3        {"name": "f", "parameters": {...}}, as the whole reply; several are joined by ";"

Arguments are passed on as they come, once the name is known. Whatever turns out to be no call to a
known function stays text.
"""

import re
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec

from kvrelay.markers import CALL_CLOSE, CALL_OPEN

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_FIRST_KEY = re.compile(r'\{\s*"([^"\\]*)"')
_LONGEST_HEAD = 512


class CallFormat(Enum):
    HERMES = auto()
    LLAMA = auto()


@dataclass(frozen=True, kw_only=True)
class CallRules:
    names: frozenset[str]
    is_parallel: bool = True
    is_required: bool = False  # then the grammar allows no text, and a cut-off opening is none
    reads_bare_json: bool = True


class CallPiece(NamedTuple):
    number: int
    name: str | None  # in a call's first piece
    arguments: str


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    type: str = "function"
    arguments: dict[str, Any] | None = None
    parameters: dict[str, Any] | None = None


class _Nesting:
    """Follows the braces of JSON."""

    def __init__(self) -> None:
        self.depth, self._in_string, self._is_escaped = 0, False, False

    def push(self, char: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif char == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._is_escaped = char == "\\"
        else:
            self.depth += (char == "{") - (char == "}")


_Reader = Generator[None, str, None]  # is sent one character at a time


class ToolCallParser:
    def __init__(self, rules: CallRules) -> None:
        self.num_calls = 0
        self.is_in_arguments = False
        self._rules = rules
        self._held = ""  # may yet be part of a call, or the space before one
        self._last_was_call = False
        self._has_text = False
        self._text: list[str] = []
        self._pieces: list[CallPiece] = []
        self._reader = self._read()
        next(self._reader)

    @property
    def is_full(self) -> bool:
        """Says whether it has the one call that was allowed."""
        return not self._rules.is_parallel and self.num_calls > 0 and not self.is_in_arguments

    def push(self, text: str) -> tuple[str, list[CallPiece]]:
        for char in text:
            if not self.is_full:
                self._reader.send(char)
        text, pieces = "".join(self._text), self._pieces
        self._text, self._pieces = [], []
        return text, pieces

    def flush(self) -> str:
        held, self._held = self._held, ""
        is_residue = self._last_was_call and CALL_CLOSE.startswith(held.strip().lstrip(";"))
        return "" if is_residue or self._rules.is_required else held

    def _read(self) -> _Reader:
        while True:
            self._held += yield
            word = self._held.lstrip()
            if self._last_was_call:
                word = word.removeprefix(";").lstrip()
            if word == "{" and self._rules.reads_bare_json and not self._has_text:
                yield from self._read_object()
            elif word == CALL_OPEN:
                while (char := (yield)).isspace():
                    self._held += char
                self._held += char
                if char == "{":
                    yield from self._read_object()
                else:
                    self._release()
            elif self._last_was_call and CALL_CLOSE.startswith(word):
                self._held = "" if word == CALL_CLOSE else self._held
            elif not CALL_OPEN.startswith(word):
                self._release()

    def _read_object(self) -> _Reader:
        """The opening brace is the last character held."""
        nesting, start = _Nesting(), len(self._held) - 1
        nesting.push("{")
        while nesting.depth:
            self._held += (char := (yield))
            nesting.push(char)
            if len(self._held) - start > _LONGEST_HEAD:
                continue
            if (head := _HEAD.fullmatch(self._held, start)) and head[1] in self._rules.names:
                yield from self._read_arguments(head[1], nesting)
                return
            if head or (
                (key := _FIRST_KEY.fullmatch(self._held, start))
                and key[1] not in _Call.__struct_fields__
            ):
                break
        else:
            # The keys are in another order, or there are no arguments.
            with suppress(msgspec.DecodeError, RecursionError):
                call = msgspec.json.decode(self._held[start:], type=_Call)
                if call.name in self._rules.names:
                    arguments = msgspec.json.encode(call.arguments or call.parameters or {})
                    self._begin_call(call.name, arguments.decode())
                    return
        self._release()

    def _read_arguments(self, name: str, nesting: _Nesting) -> _Reader:
        self._begin_call(name, "{")
        self.is_in_arguments = True
        while nesting.depth > 1:
            nesting.push(char := (yield))
            self._pieces.append(CallPiece(self.num_calls - 1, None, char))
        self.is_in_arguments = False
        while nesting.depth:
            nesting.push((yield))

    def _begin_call(self, name: str, arguments: str) -> None:
        self._pieces.append(CallPiece(self.num_calls, name, arguments))
        self.num_calls += 1
        self._held, self._last_was_call = "", True

    def _release(self) -> None:
        """Passes on what is held as text, but for a last character that could begin a call."""
        kept = int(self._held[-1] == CALL_OPEN[0] or self._held[-1].isspace())
        self._text.append(self._held[: len(self._held) - kept])
        self._held = self._held[len(self._held) - kept :]
        self._last_was_call, self._has_text = False, True

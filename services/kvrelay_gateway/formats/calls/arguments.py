"""The three ways in which models write a call's arguments. Each is read into JSON as it streams."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import regex

from kvrelay_gateway.formats.calls.types import ANY_TYPE, STRING, Types, type_of
from kvrelay_gateway.formats.scanner import SPACE, Emit, Reading, Scanner

# A function's parameters have these types. The key None stands for those that it does not name.
ParameterTypes = Mapping[str | None, Types]

_CLOSERS = {"{": "}", "[": "]"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # which templates print
# Outside a string, "<" and "`" can only begin a call's tail.
_STRUCTURE = regex.compile(r'["{}\[\]]|(?=[<`])')
_END_OR_ESCAPE = regex.compile(r'(?s)"|\\.')


@dataclass(frozen=True)
class JsonArguments:
    start = SPACE + r"(?=\{)"
    texts = ()

    def read(self, scanner: Scanner, emit: Emit, _: ParameterTypes) -> Reading[None]:
        """Brackets that the model leaves open are closed, so that the rest is not swallowed."""
        closers: list[str] = []
        while mark := (yield from scanner.until(_STRUCTURE, emit)):
            emit(mark)
            if mark == '"':
                while (end := (yield from scanner.until(_END_OR_ESCAPE, emit))) != '"':
                    emit(end)
                emit(end)
            elif mark in _CLOSERS:
                closers.append(_CLOSERS[mark])
            else:
                closers.pop()
                if not closers:
                    return
        emit("".join(reversed(closers)))


@dataclass(frozen=True, kw_only=True)
class TaggedArguments:
    """Each is `key_open KEY key_close padding VALUE padding value_close`.

    A string stands as it is, and any other value as JSON. So only the schema tells 1 from "1".
    """

    key_open: str
    key_close: str
    value_close: str
    padding: str = ""
    start = rf"(?={SPACE}<)"

    @property
    def texts(self) -> tuple[str, ...]:
        return self.key_open, self.key_close, self.value_close

    def read(self, scanner: Scanner, emit: Emit, types: ParameterTypes) -> Reading[None]:
        key_pattern, padding, end = self._patterns
        emit("{")
        comma = ""
        while key := (yield from scanner.take(key_pattern)):
            yield from scanner.take(padding)
            emit(f"{comma}{_dump(key[1])}: ")
            allowed, comma = types.get(key[1]) or types.get(None, ANY_TYPE), ", "
            if allowed == STRING:
                yield from _read_string(scanner, end, emit)
            else:
                pieces: list[str] = []
                yield from scanner.until(end, pieces.append)
                emit(_as_json("".join(pieces), allowed))
        emit("}")

    @cached_property
    def _patterns(self) -> list[regex.Pattern[str]]:
        key_open, key_close, value_close = (
            SPACE.join(map(regex.escape, each.split())) for each in self.texts
        )
        padding = regex.escape(self.padding)
        key, end = f"{SPACE}{key_open}(.{{1,256}}?){key_close}", f"(?:{padding})?{value_close}"
        return [regex.compile(each) for each in (key, padding, end)]


@dataclass(frozen=True)
class QuotedArguments:
    """As JSON, but keys are bare, and a string stands as it is between two of `quote`."""

    quote: str
    start = JsonArguments.start

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.quote,)

    def read(self, scanner: Scanner, emit: Emit, _: ParameterTypes) -> Reading[None]:
        quote, part_pattern = self._patterns
        closers: list[str] = []
        while part := (yield from scanner.take(part_pattern)):
            if part["quote"]:
                yield from _read_string(scanner, quote, emit)
            elif word := part["word"]:
                emit(_dump(word) if part["key"] else _as_json(word, ANY_TYPE))
                emit(": " if part["key"] else "")
            elif (mark := part["mark"]) in ",:":
                emit(f"{mark} ")
            elif mark in _CLOSERS:
                emit(mark)
                closers.append(_CLOSERS[mark])
            else:
                emit(closers.pop())
                if not closers:
                    return
        emit("".join(reversed(closers)))

    @cached_property
    def _patterns(self) -> list[regex.Pattern[str]]:
        quote = regex.escape(self.quote)
        word = r"(?P<word>[^\s:,{}\[\]<][^:,{}\[\]<]{0,255})(?:(?P<key>:)|(?=[,}\]<]))"
        part = rf"{SPACE}(?:(?P<quote>{quote})|(?P<mark>[:,{{}}\[\]])|{word})"
        return [regex.compile(quote), regex.compile(part)]


Syntax = JsonArguments | TaggedArguments | QuotedArguments


def _read_string(scanner: Scanner, end: regex.Pattern[str], emit: Emit) -> Reading[None]:
    emit('"')
    yield from scanner.until(end, lambda text: emit(_dump(text)[1:-1]))
    emit('"')


def _as_json(text: str, allowed: Types) -> str:
    """Text is a string, unless it spells a value of another type that is allowed."""
    spelled = _PYTHON_WORDS.get(text.strip(), text.strip())
    with suppress(msgspec.DecodeError, RecursionError):
        kind = type_of(msgspec.json.decode(spelled))
        if "string" not in allowed or kind in allowed - STRING:
            return spelled
    return _dump(text)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

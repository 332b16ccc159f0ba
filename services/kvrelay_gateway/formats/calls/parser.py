"""Finds tool calls in a reply as it streams. How the text is cut into pieces changes nothing.

Arguments are passed on as they come, once the name is known. Whatever turns out to be no call to a
known function stays text. It reads more than the grammar allows, since a client's own constraint
takes the grammar's place: any spacing, a missing tail, and a JSON call's keys in any order.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import msgspec
import regex

from kvrelay_gateway.formats.calls.arguments import JsonArguments, ParameterTypes
from kvrelay_gateway.formats.calls.format import ID, NAME, CallFormat, split_fields
from kvrelay_gateway.formats.scanner import SPACE, Reading, Scanner

CUSTOM_INPUT = "input"  # the one argument of the function that stands for a custom tool

_FIELDS = {NAME: r"(?P<name>[\w.:-]{1,128})", ID: r"\w{1,64}"}
_OBJECT = regex.compile(
    rf'{SPACE};?{SPACE}(?=\{{{SPACE}"(?:name|type|arguments|parameters|id)"{SPACE}:)',
)


@dataclass(frozen=True, kw_only=True)
class CallRules:
    format: CallFormat
    functions: Mapping[str, ParameterTypes]
    custom_names: frozenset[str] = frozenset()
    is_parallel: bool = True
    is_required: bool = False  # then the grammar allows no text, and a cut-off opening is none
    reads_bare_json: bool = True  # a reply that begins with a call as JSON, and with no opener


class CallPiece(NamedTuple):
    number: int
    name: str | None  # in a call's first piece
    arguments: str


class _JsonCall(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    type: str = "function"
    id: str = ""
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


class ToolCallParser:
    def __init__(self, rules: CallRules) -> None:
        self.num_calls = 0
        self.is_in_arguments = False
        self._rules, self._patterns = rules, _patterns(rules.format)
        self._scanner = Scanner()
        self._held: list[str] = []  # has been read, and is text unless a call follows
        self._is_after_call = False
        self._pieces: list[str | CallPiece] = []
        self._reader = self._read()

    @property
    def is_full(self) -> bool:
        """Says whether it has the one call that was allowed."""
        return not self._rules.is_parallel and self.num_calls > 0 and not self.is_in_arguments

    def push(self, text: str) -> list[str | CallPiece]:
        """Returns text and pieces of calls, in their order."""
        self._scanner.unread += text
        next(self._reader, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def flush(self) -> str:
        is_text = not (self._is_after_call or self._rules.is_required)
        return "".join(self._held) + self._scanner.unread if is_text else ""

    def _read(self) -> Reading[None]:
        rules = self._rules
        # With an opener, no grammar holds a bare call, so it counts only once it has parsed.
        read_bare = self._read_json_call if rules.format.opener else self._read_call
        while rules.reads_bare_json and not self.is_full and (yield from read_bare()):
            yield from self._read_further_calls()
        while not self.is_full:
            self._release()
            self._held = [(yield from self._scanner.until(self._patterns.opening, self._add_text))]
            if (yield from self._read_call()):
                yield from self._read_further_calls()

    def _read_further_calls(self) -> Reading[None]:
        scanner, patterns = self._scanner, self._patterns
        while not self.is_full:
            for word in patterns.tail:
                yield from scanner.take(word)
            separator = yield from scanner.take(patterns.separator)
            self._held = [separator[0]] if separator else []
            if not (separator and (yield from self._read_call())):
                yield from scanner.take(patterns.closer)
                return

    def _read_call(self) -> Reading[bool]:
        head = yield from self._scanner.peek(self._patterns.head)
        if not head or head["name"] not in self._rules.functions:
            return not head and (yield from self._read_json_call())
        yield from self._scanner.take(self._patterns.head)
        self._begin_call(head["name"])
        self.is_in_arguments = True
        types = self._rules.functions[head["name"]]
        yield from self._rules.format.arguments.read(self._scanner, self._add_arguments, types)
        self.is_in_arguments = False
        return True

    def _read_json_call(self) -> Reading[bool]:
        """Reads a whole object, whose arguments may be missing, come first, or be a string."""
        if not (space := (yield from self._scanner.take(_OBJECT))):
            return False
        self._held.append(space[0])
        start = len(self._held)
        yield from JsonArguments().read(self._scanner, self._held.append, {})
        with suppress(msgspec.DecodeError, RecursionError):
            call = msgspec.json.decode("".join(self._held[start:]), type=_JsonCall)
            text = bytes(call.arguments or call.parameters or b"null").decode()
            if isinstance(inner := msgspec.json.decode(text), str):
                text = inner
            if msgspec.json.decode(text, type=dict | None) is None:
                text = "{}"
            if call.name in self._rules.functions:
                self._begin_call(call.name)
                self._add_arguments(text)
                return True
        return False

    def _begin_call(self, name: str) -> None:
        self._pieces.append(CallPiece(self.num_calls, name, ""))
        self.num_calls += 1
        self._held, self._is_after_call = [], True

    def _add_arguments(self, text: str) -> None:
        last = self._pieces[-1] if self._pieces else None
        if isinstance(last, CallPiece):
            self._pieces[-1] = last._replace(arguments=last.arguments + text)
        elif text:
            self._pieces.append(CallPiece(self.num_calls - 1, None, text))

    def _add_text(self, text: str) -> None:
        self._pieces.append(text)
        self._is_after_call = False

    def _release(self) -> None:
        if held := "".join(self._held):
            self._add_text(held)
        self._held = []


class _Patterns(NamedTuple):
    opening: regex.Pattern[str]
    head: regex.Pattern[str]
    tail: list[regex.Pattern[str]]  # its words, of which any may be missing
    separator: regex.Pattern[str]
    closer: regex.Pattern[str]


@cache
def _patterns(format: CallFormat) -> _Patterns:
    def spaced(text: str) -> str:
        return "".join(_words(text))

    never, heads = "(?!)", "|".join(map(spaced, format.heads))
    return _Patterns(
        regex.compile(spaced(format.opener + format.intro) or never),
        regex.compile(f"(?:{heads}){format.arguments.start}"),
        [regex.compile(each) for each in _words(format.tails[0])],
        regex.compile(never if format.separator is None else spaced(format.separator)),
        regex.compile(spaced(format.closer)),
    )


def _words(text: str) -> list[str]:
    """Returns a regex for each word or mark of JSON's punctuation, and any space before it."""
    return [
        SPACE + "".join(_FIELDS.get(part) or regex.escape(part) for part in split_fields(word))
        for word in regex.findall(r"[{}\[\]:,](?![A-Z_]+\])|[^\s{}:,]+", text)
    ]

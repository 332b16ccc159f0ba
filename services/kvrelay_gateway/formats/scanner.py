"""Lets a parser of streamed text be written as if it had all of it.

A parser is a generator, which yields whenever it needs more text. The result does not depend on
where the text is cut, provided that no match of a pattern is the start of a longer one.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from regex import Match, Pattern

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]

SPACE = r"\s{0,16}"  # bounded, since text that may yet match is searched again with every piece


class Scanner:
    def __init__(self) -> None:
        self.unread = ""

    def peek(self, pattern: Pattern[str]) -> Reading[Match[str] | None]:
        while (match := pattern.match(self.unread, partial=True)) and match.partial:
            yield
        return match

    def take(self, pattern: Pattern[str]) -> Reading[Match[str] | None]:
        """Reads a match if one comes next, and otherwise nothing."""
        if match := (yield from self.peek(pattern)):
            self.unread = self.unread[match.end() :]
        return match

    def until(self, pattern: Pattern[str], emit: Emit) -> Reading[str]:
        """Passes text to `emit` as it comes, up to the first match. Reads and returns that."""
        while True:
            match = pattern.search(self.unread, partial=True)
            start = match.start() if match else len(self.unread)
            if start:
                emit(self.unread[:start])
            if match and not match.partial:
                self.unread = self.unread[match.end() :]
                return match[0]
            self.unread = self.unread[start:]
            yield

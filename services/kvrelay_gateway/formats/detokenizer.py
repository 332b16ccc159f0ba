"""Tokens to text, a piece at a time. Streamed and whole replies both come through here."""

import codecs
from collections.abc import Sequence

from kvrelay_gateway.formats.vocabulary import Vocabulary


class Detokenizer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        starts_text: bool,
        skip_special: bool,
        markers: frozenset[int] = frozenset(),
    ) -> None:
        """`markers` are control tokens that are never skipped."""
        self.num_chars = 0
        self._vocabulary = vocabulary
        self._starts_text = starts_text
        kept = vocabulary.markers | markers
        self._skipped = vocabulary.special - kept if skip_special else frozenset()
        self._partial = b""  # of a character

    def push(self, token: int) -> str:
        """Returns the characters that this token completes."""
        if token in self._skipped:
            return ""
        if self._partial or self._starts_text or (text := self._vocabulary.text_of(token)) is None:
            data = self._partial + self._vocabulary.bytes_of(token, self._starts_text)
            text, used = codecs.utf_8_decode(data, "replace", False)
            self._partial, self._starts_text = data[used:], False
        self.num_chars += len(text)
        return text

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")


class StopStrings:
    """Passes text on, except for an end that may yet turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""

    @property
    def is_stopped(self) -> bool:
        return self.matched is not None

    def push(self, text: str, *, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        text = self._held + text
        found = [(at, len(stop), stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and may_stop:
            at, length, self.matched = min(found)
            self._held = ""
            return text[: at + length if self._keep_stop else at]
        safe = min(start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, stop: str) -> int:
    """Returns where the longest end of `text` begins that is a proper prefix of `stop`."""
    at = max(0, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)

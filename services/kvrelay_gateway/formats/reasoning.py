"""Splits a chat reply into its reasoning and its answer, a piece at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from kvrelay.markers import THINK_CLOSE, THINK_OPEN
from kvrelay_gateway.formats.detokenizer import start_of_partial
from kvrelay_gateway.formats.history import Json


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    name: str
    sign: str  # a template that holds this text has this format
    opener: str
    closer: str
    after_thought: str = ""  # a grammar has the model write these two
    before_answer: str = ""
    framing: tuple[str, ...] = ()  # these are dropped from the answer's text
    is_framed_on_request: bool = False  # only if the template was told to think
    adapt: Callable[[Json], Json] = dict  # puts a past thought where the template looks for it

    @property
    def texts(self) -> tuple[str, ...]:
        return self.opener, self.closer, *self.framing

    def write(self, thought: str, fixed: Callable[[str], str]) -> str:
        """The format's own text goes through `fixed`."""
        return f"{fixed(self.opener)}\n{thought}\n{fixed(self.closer)}"


THINK = ReasoningFormat(name="think", sign=THINK_OPEN, opener=THINK_OPEN, closer=THINK_CLOSE)


class Thinking(Enum):
    """It says how a prompt leaves the model."""

    NO = auto()
    MAY = auto()  # it is a reasoning model, which may open a thought first
    BEGUN = auto()  # the template has opened one


class _Part(Enum):
    UNDECIDED = auto()
    THOUGHT = auto()
    ANSWER = auto()


class ReasoningSplitter:
    """Only a reply's start can be reasoning. The line breaks that frame it are dropped."""

    def __init__(
        self, thinking: Thinking, format: ReasoningFormat = THINK, call_opener: str = ""
    ) -> None:
        """A call in a thought is part of it, unless the thought is never closed."""
        self._opener, self._closer, self._call_opener = format.opener, format.closer, call_opener
        self._part = _Part.THOUGHT if thinking is Thinking.BEGUN else _Part.UNDECIDED
        self._held = ""
        self._drops_newlines = self._part is _Part.THOUGHT

    @property
    def is_over(self) -> bool:
        """Says whether all that follows is the answer, as it stands."""
        return self._part is _Part.ANSWER and not self._drops_newlines

    def push(self, text: str) -> tuple[str, str]:
        """Returns more reasoning, and more of the answer."""
        if self.is_over:
            return "", text
        text, self._held, thought = self._held + text, "", ""
        if self._part is _Part.UNDECIDED:
            if (start := text.lstrip()).startswith(self._opener):
                text = start.removeprefix(self._opener)
                self._part, self._drops_newlines = _Part.THOUGHT, True
            elif self._opener.startswith(start):
                self._held = text
                return "", ""
            else:
                self._part = _Part.ANSWER
        if self._part is _Part.THOUGHT:
            thought, close, text = self._trim(text).partition(self._closer)
            if not close:
                safe = thought[: self._end_of_certain_thought(thought)].rstrip("\n")
                self._held = thought[len(safe) :]
                return safe, ""
            self._part, self._drops_newlines = _Part.ANSWER, True
        return thought.rstrip("\n"), self._trim(text)

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        is_call = self._call_opener and held.lstrip("\n").startswith(self._call_opener)
        return (held, "") if self._part is _Part.THOUGHT and not is_call else ("", held)

    def _end_of_certain_thought(self, thought: str) -> int:
        end = start_of_partial(thought, self._closer)
        if not (opener := self._call_opener):
            return end
        return min(
            end, at if (at := thought.find(opener)) >= 0 else start_of_partial(thought, opener)
        )

    def _trim(self, text: str) -> str:
        if self._drops_newlines:
            text = text.lstrip("\n")
            self._drops_newlines = not text
        return text


class FramingFilter:
    """Drops a format's framing from an answer's text."""

    def __init__(self, framing: tuple[str, ...]) -> None:
        self._framing, self._held = framing, ""

    def push(self, text: str) -> str:
        text, kept = self._held + text, ""
        while found := [(at, each) for each in self._framing if (at := text.find(each)) >= 0]:
            at, marker = min(found)
            kept, text = kept + text[:at], text[at + len(marker) :]
        safe = min(start_of_partial(text, each) for each in self._framing)
        self._held = text[safe:]
        return kept + text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

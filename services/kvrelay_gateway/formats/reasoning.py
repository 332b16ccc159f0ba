"""Splits a chat reply into its reasoning and its answer, a piece at a time."""

from enum import Enum, auto

from kvrelay.markers import THINK_CLOSE, THINK_OPEN
from kvrelay_gateway.formats.detokenizer import start_of_partial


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

    def __init__(self, thinking: Thinking) -> None:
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
            if (start := text.lstrip()).startswith(THINK_OPEN):
                text = start.removeprefix(THINK_OPEN)
                self._part, self._drops_newlines = _Part.THOUGHT, True
            elif THINK_OPEN.startswith(start):
                self._held = text
                return "", ""
            else:
                self._part = _Part.ANSWER
        if self._part is _Part.THOUGHT:
            thought, close, text = self._trim(text).partition(THINK_CLOSE)
            if not close:
                safe = thought[: start_of_partial(thought, THINK_CLOSE)].rstrip("\n")
                self._held = thought[len(safe) :]
                return safe, ""
            self._part, self._drops_newlines = _Part.ANSWER, True
        return thought.rstrip("\n"), self._trim(text)

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self._part is _Part.THOUGHT else ("", held)

    def _trim(self, text: str) -> str:
        if self._drops_newlines:
            text = text.lstrip("\n")
            self._drops_newlines = not text
        return text

"""What the language needs of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from operator import add
from typing import Any, NamedTuple

from kvrelay.lang.choices import Scored
from kvrelay.lang.errors import UnsupportedError
from kvrelay.lang.settings import Chosen
from kvrelay.lang.transcript import PLAIN_FRAMES, Frames, Transcript

OnPiece = Callable[[str], None]


@dataclass(frozen=True)
class Usage:
    calls: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    # By API speculation. The tokens are an estimate, since the calls were never made.
    saved_calls: int = 0
    saved_prompt_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add, astuple(self), astuple(other)))


class Completion(NamedTuple):
    texts: list[str]  # one for each of `n`
    has_ended: bool  # all of them, and not at the limit of tokens
    usage: Usage
    meta_info: dict[str, Any]


class Backend(ABC):
    """Its coroutines run on the language's own loop."""

    frames: Frames = PLAIN_FRAMES
    usage = Usage()  # of every program that has run on it

    @abstractmethod
    async def generate(
        self, transcript: Transcript, settings: Chosen, on_piece: OnPiece | None
    ) -> Completion:
        """With `on_piece` it streams, and passes on each piece, even an empty one."""

    @abstractmethod
    async def score(
        self, transcript: Transcript, choices: Sequence[str]
    ) -> tuple[list[Scored], Usage]:
        """Returns each choice's tokens, from the first that is not one of the transcript's own."""

    @abstractmethod
    async def score_alone(self, scored: list[Scored]) -> tuple[list[Scored], Usage]:
        """The same tokens with nothing before them."""

    async def nearest_prompt(self, transcript: Transcript) -> Transcript:
        """Returns as much of the transcript as it can go on from."""
        return transcript

    def flush_cache(self) -> None:
        raise UnsupportedError(f"{type(self).__name__} has no cache to flush")

    def get_server_info(self) -> dict[str, Any]:
        raise UnsupportedError(f"{type(self).__name__} has no server info")


_default: Backend | None = None


def set_default_backend(backend: Backend | None) -> None:
    global _default
    _default = backend


def default_backend() -> Backend:
    if _default is None:
        raise RuntimeError("there is no back end: pass backend=, or call set_default_backend")
    return _default


def flush_cache(backend: Backend | None = None) -> None:
    (backend or default_backend()).flush_cache()


def get_server_info(backend: Backend | None = None) -> dict[str, Any]:
    return (backend or default_backend()).get_server_info()

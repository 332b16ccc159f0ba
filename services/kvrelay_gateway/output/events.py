"""What a choice yields, in order: `Start`, its tokens and what they spell, and `Finish`."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from kvrelay.protocol.messages import FinishReason, Logprob, Origin


class Token(Struct, gc=False):
    """A token's event follows those of the text that it completes."""

    id: int
    logprob: Logprob | None = None  # if it was asked for; nothing predicts a prompt's first token
    text_offset: int = 0  # in the choice's text, before any of it is sorted into thoughts or calls
    origin: Origin = Origin.SAMPLED
    text: str = ""  # the content that it let out


class Start(Struct, gc=False):
    scored_prompt: list[Token]  # the end of the prompt, if its logprobs were asked for


class Text(Struct, gc=False):
    text: str


class Reasoning(Struct, gc=False):
    text: str


class CallStart(Struct, gc=False):
    number: int  # among the choice's tool calls
    name: str
    is_custom: bool = False  # its "arguments" are then free text, and come in one piece


class CallArguments(Struct, gc=False):
    number: int
    text: str


class Finish(Struct, gc=False):
    reason: FinishReason | Literal["tool_calls"]
    stop_string: str | None = None


Event = Start | Token | Text | Reasoning | CallStart | CallArguments | Finish


def joined(events: Iterable[Event], kind: type[Text | Reasoning] = Text) -> str:
    return "".join([each.text for each in events if isinstance(each, kind)])

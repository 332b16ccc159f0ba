"""The Responses and Messages APIs both give a reply as a list of blocks, which stream in turn."""

import secrets
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from kvrelay_gateway.apis.base import Encoder, Json
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.input.request import SamplingParams
from kvrelay_gateway.output.events import (
    CallArguments,
    CallStart,
    Event,
    Finish,
    Reasoning,
    Start,
    Text,
    Token,
)
from kvrelay_gateway.output.reply import Reply

Kind = Literal["reasoning", "text", "call", "custom call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEncoder(Encoder):
    """A whole reply is made from the same blocks as a stream, so the two cannot differ."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.reasoning_tokens = 0
        self.finish = Finish("stop")

    def chunk(self, reply: Reply, index: int, events: list[Event]) -> bytes:
        return self.encode(self._take(reply, events))

    def choice(self, reply: Reply, index: int, events: list[Event]) -> Json:
        for _ in self._take(reply, events):
            pass
        return {}

    def encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (each["type"].encode(), msgspec.json.encode(each))
            for each in events
        )

    @abstractmethod
    def on_start(self, reply: Reply) -> Iterable[Json]: ...

    @abstractmethod
    def on_open(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def on_delta(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def on_close(self, block: Block) -> Iterable[Json]: ...

    def _take(self, reply: Reply, events: list[Event]) -> Iterator[Json]:
        for event in events:
            kind = self.blocks[-1].kind if self.blocks else None
            match event:
                case Token():
                    self.reasoning_tokens += kind == "reasoning"
                case Start():
                    yield from self.on_start(reply)
                case CallStart():
                    yield from self._open("custom call" if event.is_custom else "call", event.name)
                case Text() if kind != "text":
                    yield from self._open("text")
                case Reasoning() if kind != "reasoning":
                    yield from self._open("reasoning")
                case Finish():
                    self.finish = event
                    if not self.blocks:  # clients read the first block without looking
                        yield from self._open("text")
                    self.blocks[-1].is_cut_short = event.reason == "length"
                    yield from self.on_close(self.blocks[-1])
            if isinstance(event, Text | Reasoning | CallArguments) and event.text:
                self.blocks[-1].pieces.append(event.text)
                yield self.on_delta(self.blocks[-1], event.text)

    def _open(self, kind: Kind, name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self.on_close(self.blocks[-1])
        self.blocks.append(Block(kind, len(self.blocks), name))
        yield from self.on_open(self.blocks[-1])


def one_choice(sampling: SamplingParams) -> SamplingParams:
    if sampling.n != 1:
        raise bad_field("n", "this API gives one reply to a request")
    return sampling

"""What the gateway asks of each HTTP dialect."""

import secrets
from abc import ABC, abstractmethod
from typing import Any, Protocol

import msgspec

from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.input.request import Request
from kvrelay_gateway.output.events import Event
from kvrelay_gateway.output.reply import Reply

Json = dict[str, Any]


class Encoder(Protocol):
    """It writes one reply from its choices' events, either as a stream or as one body."""

    def chunk(self, reply: Reply, index: int, events: list[Event]) -> bytes:
        """Returns server-sent events for a choice's latest events."""

    def closing_chunk(self, reply: Reply) -> bytes:
        """Returns whatever follows the chunks of a stream that has not failed."""

    def choice(self, reply: Reply, index: int, events: list[Event]) -> Json:
        """Returns a choice's part of the body, from all of its events."""

    def body(self, reply: Reply, choices: list[msgspec.Raw]) -> object:
        """Returns the body around the choices, which are JSON already."""


class Api(ABC):
    takes_messages = True  # if so, even a short body runs the chat template, for any length of time

    @abstractmethod
    def parse(self, raw: bytes) -> tuple[Request, Encoder]:
        """Runs on any thread. The encoder outlives the request, and must not keep its bulk."""

    def error(self, error: ApiError) -> Json:
        return error.body()


def sse_event(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def new_request_id(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(12)}"

"""What the gateway asks of each HTTP dialect."""

import secrets
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.input.request import Request
from kvrelay_gateway.output.events import Event
from kvrelay_gateway.output.reply import Reply

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"


class Encoder(ABC):
    """It writes one reply from its choices' events, either as a stream or as one body."""

    def chunk(self, reply: Reply, index: int, events: list[Event]) -> bytes:
        """Returns server-sent events for a choice's latest events, if its API has streams."""
        raise NotImplementedError

    def closing_chunk(self, reply: Reply) -> bytes:
        """Returns whatever follows the chunks of a stream that has not failed."""
        return DONE

    def failure_chunk(self, reply: Reply, error: ApiError) -> bytes:
        return sse_event(error.body()) + DONE

    async def settle(self, reply: Reply) -> None:  # noqa: B027
        """It is awaited after the last event, and before the client learns of the end."""

    @abstractmethod
    def choice(self, reply: Reply, index: int, events: list[Event]) -> Json:
        """Returns a choice's part of the body, from all of its events."""

    @abstractmethod
    def body(self, reply: Reply, choices: list[msgspec.Raw]) -> object:
        """Returns the body around the choices, which are JSON already."""


class Api(ABC):
    takes_messages = True  # if so, even a short body runs the chat template, for any length of time

    @abstractmethod
    def parse(self, raw: bytes, api_key: str | None) -> tuple[Request, Encoder]:
        """Runs on any thread. The encoder outlives the request, and must not keep its bulk."""

    def error(self, error: ApiError) -> Json:
        return error.body()


def sse_event(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def new_request_id(prefix: str, separator: str = "-") -> str:
    return f"{prefix}{separator}{secrets.token_hex(12)}"

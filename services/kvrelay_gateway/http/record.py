"""What is known of one HTTP request, for its line in the log and its span. It has no prompt."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from aiohttp import web

from kvrelay.logs import with_fields
from kvrelay.tracing import NO_SPAN, Span
from kvrelay_gateway.apis.base import new_request_id
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.http.keys import Identity

logger = logging.getLogger(__name__)

MAX_CLIENT_ID_CHARS = 256
CLIENT_LEFT = 499  # nginx's status for a request that got no answer
OTHER_ROUTE = "other"  # a path is the client's own text, and a label must have few values


@dataclass
class RequestRecord:
    method: str
    route: str
    client_id: str = ""
    identity: Identity = field(default_factory=Identity)
    status: int = CLIENT_LEFT
    error: ApiError | None = None
    details: dict[str, Any] = field(default_factory=dict)
    span: Span = NO_SPAN
    holds: ExitStack = field(default_factory=ExitStack)  # on budgets, until the response is sent
    started_at: float = field(default_factory=time.monotonic)

    @cached_property
    def id(self) -> str:
        """A request that generates replaces it with its reply's."""
        return new_request_id("req")

    @classmethod
    def of(cls, request: web.Request) -> "RequestRecord":
        resource = request.match_info.route.resource
        given = request.headers.get("X-Request-Id", "")[:MAX_CLIENT_ID_CHARS]
        client_id = "".join(char if char.isprintable() else "?" for char in given)
        return cls(request.method, resource.canonical if resource else OTHER_ROUTE, client_id)

    def end(self, level: int = logging.INFO) -> None:
        fields = {
            "method": self.method,
            "route": self.route,
            "status": self.status,
            "key": self.identity.label or None,
            "client_request_id": self.client_id or None,
            "trace_id": self.span.trace_id or None,
            "total_ms": round(1000 * (time.monotonic() - self.started_at), 2),
            **self.details,
        }
        if error := self.error:  # its message may quote the user's text
            fields |= {"error": error.code or error.kind, "error_status": error.status}
            fields["error_field"] = error.param
        known = {name: value for name, value in fields.items() if value is not None}
        logger.log(level, "%s:", self.id, extra=with_fields(request_id=self.id, **known))
        self.span.end(known | {"request_id": self.id}, failed=bool(error and error.status >= 500))


RECORD = web.RequestKey("record", RequestRecord)

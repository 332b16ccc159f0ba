"""What every request passes through: its key, the limit on requests, errors, and its record."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay.options import GatewayOptions
from kvrelay.tracing import Tracer
from kvrelay_gateway import limits
from kvrelay_gateway.apis.sending import json_response
from kvrelay_gateway.budget import Budget
from kvrelay_gateway.cluster.metrics import GatewayMetrics
from kvrelay_gateway.errors import ApiError, internal_error
from kvrelay_gateway.http.connections import Connection
from kvrelay_gateway.http.cors import Cors
from kvrelay_gateway.http.keys import Keys
from kvrelay_gateway.http.record import OTHER_ROUTE, RECORD, RequestRecord

logger = logging.getLogger(__name__)

# Probes and pollers ask for these every second or so, which would drown the log.
POLLED_PATHS = "/metrics", "/v1/cluster", "/v1/dashboard"


class Guard:
    def __init__(
        self,
        options: GatewayOptions,
        open_paths: Collection[str],
        max_connections: int,
        error_body: Callable[[web.Request, ApiError], object],
        metrics: GatewayMetrics,
        tracer: Tracer,
    ) -> None:
        self.is_draining = False
        self.requests_in_flight = 0
        self._keys, self._cors = Keys(options), Cors(options.allowed_origins)
        self._open_paths, self._error_body = open_paths, error_body
        self._metrics, self._tracer = metrics, tracer
        # The other connections are left for probes, and for other tenants' shares.
        most = 2 * max_connections // 3
        self._requests = Budget(most, f"it has {most} requests in hand")
        self._unread = Budget(
            limits.MAX_UNREAD_BYTES,
            f"clients have yet to read {limits.MAX_UNREAD_BYTES} bytes of responses",
            limits.SMALL_BYTES,
        )

    def install(self, app: web.Application) -> None:
        app.middlewares.append(self._serve)
        app.on_response_prepare.extend([_on_headers, self._cors.add_headers])

    def on_malformed(self, status: int, kind: str) -> None:
        error = ApiError(status, kind, code=kind)
        self._end(RequestRecord("-", OTHER_ROUTE, status=status, error=error), logging.INFO)

    @web.middleware
    async def _serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        record = request[RECORD] = RequestRecord.of(request)
        is_polled = request.path in self._open_paths or request.path in POLLED_PATHS
        if not is_polled:
            name, parent = f"{record.method} {record.route}", request.headers.get("traceparent", "")
            record.span = self._tracer.start(name, parent, request.headers.get("tracestate", ""))
        assert isinstance(request.protocol, Connection)
        self.requests_in_flight += 1
        try:
            with request.protocol.serving(), record.holds:
                response = await self._respond(request, handler, record)
                with suppress(ConnectionError):  # it is sent here, while its memory is still held
                    await response.prepare(request)
                    await response.write_eof()
                return response
        finally:
            self.requests_in_flight -= 1
            is_routine = is_polled and (record.status < 400 or request.path == "/ready")
            self._end(record, logging.DEBUG if is_routine else logging.INFO)

    async def _respond(
        self, request: web.Request, handler: Handler, record: RequestRecord
    ) -> web.StreamResponse:
        if (preflight := self._cors.preflight(request)) is not None:
            return preflight
        try:
            if request.path not in self._open_paths:
                self._admit(request, record)
            response = await handler(request)
            if (size := response.content_length or 0) > limits.SMALL_BYTES:
                record.holds.enter_context(self._unread.hold(record.identity.tenant, size))
            return response
        except ApiError as error:
            record.error = error
        except web.HTTPException as error:
            where = f"{request.method} {request.path:.200}"
            record.error = ApiError(error.status, f"{error.reason}: {where}")
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException:  # a panic in a Rust library is no Exception
            logger.exception("%s: the request failed", record.id)
            record.error = internal_error()
        record.error.__traceback__ = None  # or the record would keep the frames, and the body
        response = json_response(self._error_body(request, record.error), record.error.status)
        if response.status in (429, 503):
            response.headers["Retry-After"] = "1"
        return response

    def _admit(self, request: web.Request, record: RequestRecord) -> None:
        record.identity = self._keys.identify(request.headers)
        if request.method == "POST":
            if self.is_draining:
                raise ApiError(503, "the server is shutting down")
            record.holds.enter_context(self._requests.hold(record.identity.tenant, 1))

    def _end(self, record: RequestRecord, level: int) -> None:
        self._metrics.responses(record.route, record.status).inc()
        record.end(level)


async def _on_headers(request: web.Request, response: web.StreamResponse) -> None:
    if record := request.get(RECORD):
        record.status = response.status
        response.headers["X-Request-Id"] = record.client_id or record.id

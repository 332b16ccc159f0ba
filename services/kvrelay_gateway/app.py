"""The routes, and what stands in front of all of them: keys, limits and error objects."""

import hmac
import logging
import time
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay.metrics import metrics_response
from kvrelay_gateway.apis.base import Api, Encoder
from kvrelay_gateway.apis.openai.chat import ChatCompletions
from kvrelay_gateway.apis.openai.completions import Completions
from kvrelay_gateway.apis.responses import json_response, send_stream, send_whole
from kvrelay_gateway.apis.sglang.generate import Generate
from kvrelay_gateway.apis.sglang.info import InfoRoutes
from kvrelay_gateway.apis.sse import SSE_WRITER, SseWriter
from kvrelay_gateway.apis.tokenize import detokenize, tokenize
from kvrelay_gateway.cluster.jobs import Cluster
from kvrelay_gateway.dashboard.feed import Dashboard
from kvrelay_gateway.dashboard.page import PAGE_PATHS, page_routes
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.input.processor import Caller, InputProcessor, ProcessedRequest
from kvrelay_gateway.input.readers import BodyQueue
from kvrelay_gateway.input.structured.checker import GrammarChecker
from kvrelay_gateway.output.reply import Reply

logger = logging.getLogger(__name__)


OPEN_PATHS = ("/health", "/ready", *PAGE_PATHS)


APIS: dict[str, Api] = {
    "/v1/chat/completions": ChatCompletions(),
    "/v1/completions": Completions(),
    "/generate": Generate(),
}


class App:
    def __init__(self, cluster: Cluster, inputs: InputProcessor, api_keys: tuple[str, ...]) -> None:
        self.is_draining = False
        self.requests_in_flight = 0
        self.dashboard = Dashboard(cluster, inputs)
        self._cluster, self._inputs, self._api_keys = cluster, inputs, api_keys
        self._grammars = GrammarChecker(inputs.tokenizer.info(inputs.config))
        self._started = int(time.time())
        self._bodies = BodyQueue(bool(inputs.tokenizer.processor), inputs.options)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app[SSE_WRITER] = SseWriter()
        app.add_routes(
            [
                *(web.post(path, partial(self._generate, api)) for path, api in APIS.items()),
                *InfoRoutes(self._cluster, self._inputs).routes(),
                web.post("/tokenize", self._tokenize),
                web.post("/detokenize", self._detokenize),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.get("/v1/cluster", self._cluster_view),
                web.get("/v1/dashboard", self._dashboard_feed),
                *page_routes(),
                web.get("/metrics", self._metrics),
                web.get("/health", self._health),
                web.get("/ready", self._ready),
            ]
        )
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self.requests_in_flight += 1
        try:
            if request.path not in OPEN_PATHS:
                self._authenticate(request)
                if self.is_draining and request.method == "POST":
                    raise ApiError(503, "the server is shutting down")
            return await handler(request)
        except ApiError as error:
            return _error_response(request, error)
        except web.HTTPException as error:
            where = f"{request.method} {request.path:.200}"
            return _error_response(request, ApiError(error.status, f"{error.reason}: {where}"))
        except Exception:
            logger.exception("a request failed")
            return _error_response(
                request, ApiError(500, "internal error; the gateway's log has the cause")
            )
        finally:
            self.requests_in_flight -= 1

    def _authenticate(self, request: web.Request) -> str | None:
        """Returns the caller's key, if keys are in use."""
        if not self._api_keys:
            return None
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and token.isascii():
            for key in self._api_keys:
                if hmac.compare_digest(key, token.strip()):
                    return key
        message = "send a valid key as 'Authorization: Bearer KEY'"
        raise ApiError(401, message, code="invalid_api_key")

    async def _generate(self, api: Api, http: web.Request) -> web.StreamResponse:
        """Serves a request to any of the APIs, from its body to the end of its reply."""
        inputs, caller = self._inputs, Caller(self._cluster.check_open(), self._authenticate(http))

        def process(raw: bytes) -> tuple[ProcessedRequest, Encoder]:
            request, encoder = api.parse(raw)
            return inputs.process(request, caller), encoder

        request, encoder = await self._bodies.read(http, process, api.takes_messages)
        with self._bodies.image_memory.holding_tiles(request.jobs):
            if request.grammar:
                request.constrain(await self._grammars.check(request.grammar))
            with (
                Reply(self._cluster, request, inputs.name, inputs.tokenizer.vocabulary) as reply,
                self.dashboard.trails(caller.api_key).following(request.jobs),
            ):
                if request.may_be_refused:  # the status cannot be taken back once it is sent
                    await reply.wait_until_accepted()
                if request.stream:
                    return await send_stream(http, reply, api, encoder)
                return await send_whole(reply, encoder)

    async def _tokenize(self, request: web.Request) -> web.Response:
        return json_response(await self._bodies.read(request, partial(tokenize, self._inputs)))

    async def _detokenize(self, request: web.Request) -> web.Response:
        return json_response(await self._bodies.read(request, partial(detokenize, self._inputs)))

    def _model_card(self) -> dict[str, Any]:
        return {
            "id": self._inputs.name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvrelay",
            "max_model_len": self._inputs.config.context_length,
        }

    async def _models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def _model(self, request: web.Request) -> web.Response:
        self._inputs.check_model(request.match_info["name"])
        return json_response(self._model_card())

    async def _cluster_view(self, request: web.Request) -> web.Response:
        dispatcher = self._cluster.dispatcher
        workers = [
            {
                "id": worker.info.id,
                "role": worker.info.role,
                "host": worker.info.host,
                "pid": worker.info.pid,
                "state": worker.status.state,
                "running": worker.status.running,
                "pages": worker.status.pages,
                "endpoint": worker.info.endpoint,
                "metrics_url": worker.info.metrics_url,
            }
            for worker in sorted(dispatcher.workers.values(), key=lambda each: each.info.id)
        ]
        return json_response({"waiting": dispatcher.num_waiting, "workers": workers})

    async def _dashboard_feed(self, request: web.Request) -> web.Response:
        response = json_response(self.dashboard.feed(self._authenticate(request)))
        response.headers["Cache-Control"] = "no-store"
        return response

    async def _metrics(self, request: web.Request) -> web.Response:
        return metrics_response(self._cluster.metrics.registry)

    async def _health(self, request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def _ready(self, request: web.Request) -> web.Response:
        if self.is_draining:
            raise ApiError(503, "the server is shutting down")
        if not self._cluster.is_ready:
            raise ApiError(503, "waiting for workers")
        return json_response({"status": "ready"})


def _error_response(request: web.Request, error: ApiError) -> web.Response:
    api = APIS.get(request.path)
    response = json_response(api.error(error) if api else error.body(), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response

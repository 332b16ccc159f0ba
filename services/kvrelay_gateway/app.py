"""The routes, and the path of a request that generates, from its body to the end of its reply."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from kvrelay.metrics import metrics_response
from kvrelay.options import ClusterOptions
from kvrelay.tracing import Tracer
from kvrelay_gateway import limits
from kvrelay_gateway.apis.adapters import AdapterRoutes
from kvrelay_gateway.apis.anthropic.messages import Messages, count_tokens
from kvrelay_gateway.apis.base import Api, Encoder
from kvrelay_gateway.apis.openai.chat import ChatCompletions
from kvrelay_gateway.apis.openai.completions import Completions
from kvrelay_gateway.apis.openai.embeddings import Embeddings
from kvrelay_gateway.apis.openai.responses.api import Responses
from kvrelay_gateway.apis.openai.responses.store import ResponseStore
from kvrelay_gateway.apis.sending import json_response, send_stream, send_whole
from kvrelay_gateway.apis.sglang.generate import Generate
from kvrelay_gateway.apis.sglang.info import InfoRoutes
from kvrelay_gateway.apis.sse import SSE_WRITER, SseWriter
from kvrelay_gateway.apis.tokenize import detokenize, tokenize
from kvrelay_gateway.budget import Budget
from kvrelay_gateway.cluster.jobs import Cluster
from kvrelay_gateway.dashboard.feed import Dashboard
from kvrelay_gateway.dashboard.page import PAGE_PATHS, page_routes
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.http.guard import Guard
from kvrelay_gateway.http.record import RECORD
from kvrelay_gateway.input.images.memory import ImageMemory
from kvrelay_gateway.input.processor import Caller, InputProcessor, ProcessedRequest
from kvrelay_gateway.input.readers import BodyQueue
from kvrelay_gateway.input.structured.checker import GrammarChecker
from kvrelay_gateway.output.reply import Reply

OPEN_PATHS = frozenset({"/health", "/ready", *PAGE_PATHS})
ADAPTER_PATHS = [f"{v1}/{verb}_lora_adapter" for v1 in ("/v1", "") for verb in ("load", "unload")]


class App:
    def __init__(
        self,
        cluster: Cluster,
        inputs: InputProcessor,
        max_connections: int,
        tracer: Tracer,
        store: ResponseStore,
        cluster_options: ClusterOptions,
    ) -> None:
        self._responses = Responses(store)
        self._apis: dict[str, Api] = {
            "/v1/chat/completions": ChatCompletions(),
            "/v1/completions": Completions(),
            "/v1/embeddings": Embeddings(inputs.config),
            "/v1/responses": self._responses,
            "/v1/messages": Messages(),
            "/generate": Generate(),
        }
        self.guard = Guard(
            inputs.options, OPEN_PATHS, max_connections, self._error_body, cluster.metrics, tracer
        )
        self.dashboard = Dashboard(cluster, inputs)
        self._cluster, self._inputs = cluster, inputs
        self._grammars = GrammarChecker(inputs.tokenizer.info(inputs.config))
        self._started = int(time.time())
        self._bodies = BodyQueue(bool(inputs.tokenizer.processor), inputs.options)
        self._adapters = AdapterRoutes(cluster, inputs, self._bodies, cluster_options)
        self._images = ImageMemory()
        self._prompts = _memory(limits.MAX_PROMPT_BYTES, "prompts")
        self._replies = _memory(limits.MAX_REPLY_BYTES, "replies that are not streamed")
        self._backlogs = _memory(limits.MAX_BACKLOG_BYTES, "streams that are not being read")

    def application(self) -> web.Application:
        app = web.Application()
        self.guard.install(app)
        app[SSE_WRITER] = SseWriter()
        app.add_routes(
            [
                *(web.post(path, partial(self._generate, api)) for path, api in self._apis.items()),
                *InfoRoutes(self._cluster, self._inputs).routes(),
                web.post("/tokenize", partial(self._convert, tokenize)),
                web.post("/detokenize", partial(self._convert, detokenize)),
                web.post("/v1/messages/count_tokens", partial(self._convert, count_tokens)),
                web.get("/v1/responses/{id}", self._stored_response),
                web.delete("/v1/responses/{id}", self._stored_response),
                *(web.post(path, self._change_adapters) for path in ADAPTER_PATHS),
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

    async def _generate(self, api: Api, http: web.Request) -> web.StreamResponse:
        record, inputs = http[RECORD], self._inputs
        key, _, tenant = record.identity
        caller = Caller(self._cluster.check_open(tenant), key, tenant, record.span.traceparent)

        def process(raw: bytes) -> tuple[ProcessedRequest, Encoder]:
            request, encoder = api.parse(raw, key)
            return inputs.process(request, caller), encoder

        request, encoder = await self._bodies.read(http, tenant, process, api.takes_messages)
        record.id, adapter = request.id, request.jobs[0].adapter
        model = adapter.name if adapter else inputs.name
        with (
            self._images.holding_tiles(request.jobs),
            self._prompts.hold(tenant, request.held_bytes),
        ):
            if request.grammar:
                request.constrain(*await self._grammars.check(request.grammar, tenant))
            with (
                Reply(self._cluster, request, model, inputs.tokenizer.vocabulary) as reply,
                self.dashboard.trails(key).following(request.jobs),
                (self._backlogs if request.stream else self._replies).hold(tenant) as hold,
            ):
                try:
                    if request.may_be_refused:  # the status cannot be taken back once it is sent
                        await reply.wait_until_accepted()
                    if request.stream:
                        return await send_stream(http, reply, encoder, hold)
                    return await send_whole(reply, encoder, hold)
                finally:
                    record.details, record.error = reply.summary(), reply.error
                    reply.trace(record.span)

    async def _convert(
        self, convert: Callable[[InputProcessor, bytes], object], request: web.Request
    ) -> web.Response:
        tenant = request[RECORD].identity.tenant
        return json_response(
            await self._bodies.read(request, tenant, partial(convert, self._inputs))
        )

    async def _stored_response(self, request: web.Request) -> web.Response:
        act = self._responses.delete if request.method == "DELETE" else self._responses.retrieve
        return await act(request.match_info["id"], request[RECORD].identity.api_key)

    async def _change_adapters(self, request: web.Request) -> web.Response:
        act = self._adapters.unload if "unload" in request.path else self._adapters.load
        return await act(request, request[RECORD].identity.api_key)

    def _error_body(self, request: web.Request, error: ApiError) -> object:
        api = self._apis.get(request.path.removesuffix("/count_tokens"))
        return api.error(error) if api else error.body()

    def _model_card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvrelay",
            "max_model_len": self._inputs.config.context_length,
            "parent": self._inputs.name if name in self._inputs.adapters else None,
        }

    async def _models(self, request: web.Request) -> web.Response:
        names = self._inputs.model_names
        return json_response({"object": "list", "data": list(map(self._model_card, names))})

    async def _model(self, request: web.Request) -> web.Response:
        self._inputs.check_model(name := request.match_info["name"])
        return json_response(self._model_card(name))

    async def _cluster_view(self, request: web.Request) -> web.Response:
        dispatcher = self._cluster.dispatcher
        workers = [
            {
                "id": worker.info.id,
                "role": worker.info.role,
                "host": worker.info.host,
                "pid": worker.info.pid,
                "state": worker.status.state,
                "weight_version": (known := worker.status.fingerprint) and (known.version or None),
                "system_fingerprint": known and known.name,
                "running": worker.status.running,
                "pages": worker.status.pages,
                "endpoint": worker.info.endpoint,
                "metrics_url": worker.info.metrics_url,
            }
            for worker in sorted(dispatcher.workers.values(), key=lambda each: each.info.id)
        ]
        return json_response({"waiting": dispatcher.num_waiting, "workers": workers})

    async def _dashboard_feed(self, request: web.Request) -> web.Response:
        response = json_response(self.dashboard.feed(request[RECORD].identity.api_key))
        response.headers["Cache-Control"] = "no-store"
        return response

    async def _metrics(self, request: web.Request) -> web.Response:
        return metrics_response(self._cluster.metrics.registry)

    async def _health(self, request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def _ready(self, request: web.Request) -> web.Response:
        if self.guard.is_draining:
            raise ApiError(503, "the server is shutting down")
        if not self._cluster.is_ready:
            raise ApiError(503, "waiting for workers")
        return json_response({"status": "ready"})


def _memory(limit: int, what: str) -> Budget:
    return Budget(limit, f"it holds {limit} bytes of {what}", limits.SMALL_BYTES)

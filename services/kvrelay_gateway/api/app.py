"""The routes, and what stands in front of all of them: keys, limits and error objects."""

import asyncio
import hmac
import logging
import os
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay.metrics import metrics_response
from kvrelay_gateway.api.intake import Caller, Intake, Order
from kvrelay_gateway.api.outbox import OUTBOX, Outbox
from kvrelay_gateway.api.readers import Readers, is_light
from kvrelay_gateway.api.responses import json_response, send_events, send_stream, send_whole
from kvrelay_gateway.api.shapes import Shaper
from kvrelay_gateway.cluster import Cluster
from kvrelay_gateway.dashboard.feed import Dashboard
from kvrelay_gateway.dashboard.page import PAGE_PATHS, page_routes
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.images.memory import ImageMemory
from kvrelay_gateway.reply import Reply
from kvrelay_gateway.sglang.info import InfoRoutes
from kvrelay_gateway.sglang.reply import GenerateShaper
from kvrelay_gateway.sglang.request import take_generate
from kvrelay_gateway.structured.checker import GrammarChecker

logger = logging.getLogger(__name__)

T = TypeVar("T")

OPEN_PATHS = ("/health", "/ready", *PAGE_PATHS)
BODY_TIMEOUT_SECONDS = 60
LARGE_BODY_BYTES = 256 * 2**10
TEXT_THREADS = min(os.cpu_count() or 1, 8)  # the tokenizer releases the GIL
IMAGE_THREADS = 4


class Api:
    def __init__(self, cluster: Cluster, intake: Intake, api_keys: tuple[str, ...]) -> None:
        self.is_draining = False
        self.requests_in_flight = 0
        self.dashboard = Dashboard(cluster, intake)
        self._cluster, self._intake, self._api_keys = cluster, intake, api_keys
        self._grammars = GrammarChecker(intake.lexicon())
        self._started = int(time.time())
        # Two lanes, so that megabytes of text never stand in front of an ordinary request.
        self._small_bodies = Readers("intake", TEXT_THREADS)
        self._large_bodies = Readers("large-intake", 1)
        # A third, since an image takes a while to decode, and longer to download.
        self._image_bodies = ThreadPoolExecutor(IMAGE_THREADS, thread_name_prefix="image-intake")
        self._image_memory = ImageMemory()

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app[OUTBOX] = Outbox()
        app.add_routes(
            [
                web.post("/v1/chat/completions", self._chat),
                web.post("/v1/completions", self._completion),
                web.post("/generate", self._sglang_generate),
                *InfoRoutes(self._cluster, self._intake).routes(),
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
            return _error_response(error)
        except web.HTTPException as error:
            where = f"{request.method} {request.path:.200}"
            return _error_response(ApiError(error.status, f"{error.reason}: {where}"))
        except Exception:
            logger.exception("a request failed")
            return _error_response(ApiError(500, "internal error; the gateway's log has the cause"))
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

    async def _read(self, request: web.Request, work: Callable[..., T], *more: object) -> T:
        """Reads the body and runs `work` on it, off the event loop unless it is brief."""
        raw = await _read_body(request, self._intake.max_body_bytes)
        read = partial(work, raw, *more)
        if self._intake.may_hold_images(raw):
            with self._image_memory.holding(raw):
                return await asyncio.get_running_loop().run_in_executor(self._image_bodies, read)
        if work == self._intake.completion and is_light(raw):  # a chat template may take any time
            return await self._small_bodies.run_here(read)
        lane = self._large_bodies if len(raw) > LARGE_BODY_BYTES else self._small_bodies
        return await lane.run(read)

    async def _take(self, request: web.Request, take: Callable[[bytes, Caller], T]) -> T:
        caller = Caller(self._cluster.check_open(), self._authenticate(request))
        return await self._read(request, take, caller)

    @asynccontextmanager
    async def _running(self, request: web.Request, order: Order) -> AsyncIterator[Reply]:
        """Whatever could refuse the order has had its say, so a status can be sent."""
        jobs = [choice.job for choice in order.choices]
        has_images = any(job.images for job in jobs)
        with self._image_memory.holding_tiles(jobs) if has_images else nullcontext():
            if order.grammar:
                order.constrain(await self._grammars.check(order.grammar))
            trails = self.dashboard.trails(self._authenticate(request))
            with (
                Reply(self._cluster, order.choices, order.choices_per_prompt) as reply,
                trails.following(jobs),
            ):
                if order.may_be_refused:
                    await reply.wait_until_taken()
                yield reply

    async def _generate(
        self, request: web.Request, take: Callable[[bytes, Caller], Order]
    ) -> web.StreamResponse:
        order = await self._take(request, take)
        shaper = Shaper(order, self._intake.name, self._intake.tokenizer.vocabulary)
        async with self._running(request, order) as reply:
            if order.stream:
                return await send_stream(request, reply, shaper, include_usage=order.include_usage)
            return await send_whole(reply, shaper)

    async def _sglang_generate(self, request: web.Request) -> web.StreamResponse:
        generate = await self._take(request, partial(take_generate, self._intake))
        async with self._running(request, order := generate.order) as reply:
            shaper = GenerateShaper(generate, reply, self._intake.tokenizer.vocabulary)
            if order.stream:
                return await send_events(request, order.id, shaper.events())
            response = json_response(await shaper.whole())
            response.headers["X-Request-Id"] = order.id
            return response

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, self._intake.chat)

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, self._intake.completion)

    async def _tokenize(self, request: web.Request) -> web.Response:
        return json_response(await self._read(request, self._intake.tokenize))

    async def _detokenize(self, request: web.Request) -> web.Response:
        return json_response(await self._read(request, self._intake.detokenize))

    def _model_card(self) -> dict[str, Any]:
        return {
            "id": self._intake.name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvrelay",
            "max_model_len": self._intake.config.context_length,
        }

    async def _models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def _model(self, request: web.Request) -> web.Response:
        self._intake.check_model(request.match_info["name"])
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


async def _read_body(request: web.Request, most_bytes: int) -> bytes:
    """Not `request.read`, which would keep the body for as long as the request waits and runs."""
    too_large = f"the body is larger than the limit of {most_bytes} bytes"
    if (request.content_length or 0) > most_bytes:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            while piece := await request.content.readany():
                body += piece
                if len(body) > most_bytes:
                    raise ApiError(413, too_large)
    except TimeoutError as error:
        raise ApiError(408, f"the body took more than {BODY_TIMEOUT_SECONDS} s") from error
    except (web.RequestPayloadError, ConnectionError) as error:
        raise ApiError(400, f"the body could not be read: {error}") from error
    return bytes(body)


def _error_response(error: ApiError) -> web.Response:
    response = json_response(error.body(), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response

"""The routes beside `/generate`."""

import asyncio

from aiohttp import web
from msgspec.structs import asdict

from kvrelay import __version__
from kvrelay_gateway.apis.sending import json_response
from kvrelay_gateway.cluster.jobs import Cluster
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.formats.frames import role_frames
from kvrelay_gateway.input.processor import InputProcessor

FLUSH_TIMEOUT_SECONDS = 60


class InfoRoutes:
    def __init__(self, cluster: Cluster, inputs: InputProcessor) -> None:
        self._cluster, self._inputs = cluster, inputs
        self._model = {
            "model_path": inputs.name,
            "tokenizer_path": inputs.name,
            "is_generation": not inputs.config.embedding,
            "max_model_len": inputs.config.context_length,
            "role_frames": role_frames(inputs.tokenizer),
        }

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(f"/{get}model_info", self._model_info) for get in ("", "get_")),
            *(web.get(f"/{get}server_info", self._server_info) for get in ("", "get_")),
            web.post("/flush_cache", self._flush_cache),
        ]

    async def _model_info(self, request: web.Request) -> web.Response:
        return json_response(self._model)

    async def _server_info(self, request: web.Request) -> web.Response:
        options, served = asdict(self._inputs.options), self._cluster.model
        del options["api_key"], options["api_key_label"]
        learnt = served and {
            "max_total_num_tokens": served.pool_tokens,
            "weight_version": served.fingerprint.version or None,
            **asdict(served.fingerprint),
        }
        return json_response(options | self._model | (learnt or {}) | {"version": __version__})

    async def _flush_cache(self, request: web.Request) -> web.Response:
        try:
            async with asyncio.timeout(FLUSH_TIMEOUT_SECONDS):
                await self._cluster.registry.flush_caches()
        except TimeoutError as error:
            raise ApiError(504, f"a worker has not flushed in {FLUSH_TIMEOUT_SECONDS} s") from error
        return json_response({"status": "flushed"})

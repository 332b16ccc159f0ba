"""The routes that load and unload LoRA adapters, with vLLM's and SGLang's bodies."""

import asyncio
from functools import partial
from typing import Annotated, TypeVar

from aiohttp import web
from msgspec import Meta, Struct

from kvrelay.errors import StartupError
from kvrelay.options import ClusterOptions, Label
from kvrelay.weights.peft import AdapterSource
from kvrelay_gateway.apis.body import parse_body
from kvrelay_gateway.apis.sending import json_response
from kvrelay_gateway.cluster.jobs import Cluster
from kvrelay_gateway.errors import ApiError, bad_field
from kvrelay_gateway.input.processor import InputProcessor
from kvrelay_gateway.input.readers import BodyQueue

MAX_ADAPTERS = 4096
LOAD_TIMEOUT_SECONDS = 120


class UnloadBody(Struct):
    lora_name: Label


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False


B = TypeVar("B", bound=UnloadBody)


class AdapterRoutes:
    def __init__(
        self, cluster: Cluster, inputs: InputProcessor, bodies: BodyQueue, options: ClusterOptions
    ) -> None:
        """Raises StartupError if one of --lora-modules cannot be read."""
        self._cluster, self._inputs, self._bodies = cluster, inputs, bodies
        self._source, self._is_allowed = AdapterSource(options), bool(options.lora_dir)
        self._one_at_a_time = asyncio.Lock()
        for adapter in self._source.given():
            if adapter.name in inputs.model_names:
                raise StartupError(f"--lora-modules: {adapter.name} is the base model's name")
            inputs.adapters[adapter.name] = adapter

    async def load(self, request: web.Request, api_key: str | None) -> web.Response:
        body, adapters = await self._read(request, api_key, LoadBody), self._inputs.adapters
        name = body.lora_name
        async with self._one_at_a_time:
            if name in self._inputs.model_names and not (name in adapters and body.load_inplace):
                raise bad_field("lora_name", f"{name} is in use; load_inplace replaces an adapter")
            if name not in adapters and len(adapters) >= MAX_ADAPTERS:
                raise bad_field("lora_name", f"{MAX_ADAPTERS} adapters are loaded; unload one")
            self._cluster.check_open("")
            try:
                adapter = await asyncio.to_thread(self._source.identify, name, body.lora_path)
                async with asyncio.timeout(LOAD_TIMEOUT_SECONDS):
                    problem = await self._cluster.registry.load_adapter(adapter)
            except StartupError as error:
                problem = str(error)
            except TimeoutError as error:
                raise ApiError(504, f"a worker took over {LOAD_TIMEOUT_SECONDS} s") from error
            if problem:
                raise bad_field("lora_path", problem)
            if (replaced := adapters.get(name)) and replaced != adapter:
                self._cluster.registry.drop_adapter(replaced)
            adapters[name] = adapter
        return json_response({"status": "loaded", "lora_name": name})

    async def unload(self, request: web.Request, api_key: str | None) -> web.Response:
        """Requests that have been accepted still finish."""
        name = (await self._read(request, api_key, UnloadBody)).lora_name
        if not (adapter := self._inputs.adapters.pop(name, None)):
            raise ApiError(404, f"lora_name: no adapter is named {name}", param="lora_name")
        self._cluster.registry.drop_adapter(adapter)
        return json_response({"status": "unloaded", "lora_name": name})

    async def _read(self, request: web.Request, api_key: str | None, kind: type[B]) -> B:
        if not self._is_allowed:
            raise ApiError(403, "adapters can be changed only on a server with --lora-dir")
        # An adapter answers for every key, so one tenant must not be able to replace another's.
        if api_key != next(iter(self._inputs.options.api_key), None):
            raise ApiError(403, "only the first --api-key may change adapters")
        return await self._bodies.read(request, "", partial(parse_body, kind=kind))

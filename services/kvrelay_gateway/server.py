"""A gateway process, from start to drained."""

import asyncio
import gc
import logging
import os
import signal
import socket
import time
from pathlib import Path

from aiohttp import web

from kvrelay.directory import Directory
from kvrelay.directory.embedded import EmbeddedDirectory
from kvrelay.errors import StartupError
from kvrelay.heap import end_loading
from kvrelay.net.addresses import join_address
from kvrelay.tracing import make_tracer
from kvrelay_gateway.apis.openai.responses.store import MemoryStore, ResponseStore
from kvrelay_gateway.app import App
from kvrelay_gateway.cluster.jobs import Cluster
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.formats.tokenizer import ModelTokenizer
from kvrelay_gateway.http.connections import Listener, connection_limit
from kvrelay_gateway.input.processor import InputProcessor
from kvrelay_gateway.spec import GatewaySpec

logger = logging.getLogger(__name__)

# Between collections. One step's updates pass Python's own 700, and every hundredth collection
# walks each name in the mirror of the workers' caches.
YOUNG_OBJECTS = 20_000


async def run_gateway(spec: GatewaySpec, directory: Directory | None = None) -> None:
    """Serves until SIGTERM, and then until the requests in hand end or run out of time."""
    directory = directory or EmbeddedDirectory(spec.credentials, listening_fd=spec.directory_fd)
    takes_images = spec.model.image_token is not None
    tokenizer = ModelTokenizer(Path(spec.folder), takes_images, spec.options.chat_template)
    inputs = InputProcessor(spec.name, spec.model, tokenizer, spec.options)
    if not spec.model.embedding:
        inputs.prompts.chat_format.log_choice()
    tracer = make_tracer(spec.cluster.otlp_traces_endpoint, "gateway")
    end_loading()
    gc.set_threshold(YOUNG_OBJECTS)
    http = socket.socket(fileno=spec.http_fd)

    def on_whole() -> None:
        if spec.ready_fd >= 0:
            os.write(spec.ready_fd, b".")
        else:
            logger.info("ready to serve %s", spec.name)

    cluster = Cluster(spec.options, spec.cluster, on_whole, spec.credentials, spec.model.digest())
    max_connections = connection_limit(spec.options.max_queued_requests)
    app = App(cluster, inputs, max_connections, tracer, _response_store(spec), spec.cluster)
    stopping = asyncio.Event()
    deadline = 0.0

    def on_signal() -> None:
        nonlocal deadline
        deadline = 0 if stopping.is_set() else time.monotonic() + spec.cluster.drain_timeout_seconds
        stopping.set()

    for signum in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signum, on_signal)

    # Cancelling a handler when its client leaves is what cancels the request's jobs.
    runner = web.AppRunner(app.application(), handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    assert runner.server is not None
    listener = Listener(http, runner.server, max_connections, app.guard.on_malformed)
    address = join_address(*http.getsockname()[:2])
    try:
        listener.start()
    except OSError as error:  # another process had bound the port too, and listened first
        problem = f"cannot listen on {address}: {error.strerror}"
        raise StartupError(f"{problem}; choose another --port") from error
    logger.info("listens at http://%s", address)
    async with asyncio.TaskGroup() as group:
        background = [
            group.create_task(directory.watch(cluster.registry)),
            group.create_task(cluster.watch_deadlines()),
            group.create_task(app.dashboard.history.record()),
        ]
        await stopping.wait()

        app.guard.is_draining = True
        while app.guard.requests_in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        cluster.fail_all(ApiError(503, "the server shut down before the reply was complete"))
        listener.close()
        await runner.cleanup()
        for task in background:
            task.cancel()
    tracer.close()


def _response_store(spec: GatewaySpec) -> ResponseStore:
    if spec.options.response_store == "memory":
        return MemoryStore(spec.options)
    if not spec.redis_url:
        raise StartupError("--response-store redis is for `kvrelay gateway`; `serve` has no Redis")
    from kvrelay_gateway.apis.openai.responses.redis_store import RedisStore  # It loads Redis.

    return RedisStore(spec.redis_url, spec.credentials, spec.options)

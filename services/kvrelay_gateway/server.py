"""A gateway process, from start to drained."""

import asyncio
import gc
import os
import signal
import socket
import time
from pathlib import Path

from aiohttp import web

from kvrelay.directory.embedded import watch_forever
from kvrelay_gateway.api.app import Api
from kvrelay_gateway.api.intake import Intake
from kvrelay_gateway.cluster import Cluster
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.spec import GatewaySpec
from kvrelay_gateway.text.tokenizer import ModelTokenizer

LISTEN_BACKLOG = 4096


async def run_gateway(spec: GatewaySpec) -> None:
    """Serves until SIGTERM, and then until the requests in hand end or run out of time."""
    intake = Intake(spec.name, spec.model, ModelTokenizer(Path(spec.folder)), spec.options)
    gc.freeze()  # or each full collection would walk all of transformers, and stall streams
    cluster = Cluster(spec.options, spec.cluster, on_whole=lambda: os.write(spec.ready_fd, b"."))
    api = Api(cluster, intake, spec.options.api_key)
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)

    # Cancelling a handler when its client leaves is what cancels the request's jobs.
    runner = web.AppRunner(
        api.application(), handler_cancellation=True, access_log=None, shutdown_timeout=1
    )
    await runner.setup()
    await web.SockSite(runner, socket.socket(fileno=spec.http_fd), backlog=LISTEN_BACKLOG).start()
    async with asyncio.TaskGroup() as group:
        background = [
            group.create_task(watch_forever(spec.directory_fd, cluster.meet)),
            group.create_task(cluster.watch_deadlines()),
        ]
        await stopping.wait()

        api.is_draining = True
        deadline = time.monotonic() + spec.cluster.drain_timeout_seconds
        while api.requests_in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        cluster.fail_all(ApiError(503, "the server shut down before the reply was complete"))
        await runner.cleanup()
        for task in background:
            task.cancel()

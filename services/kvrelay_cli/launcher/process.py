"""What every service's process does, whether `serve` started it or a role command is it."""

import asyncio
import logging
import os
import resource
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import NoReturn

from msgspec.structs import replace

from kvrelay.cgroups import quota_threads
from kvrelay.config.worker import WorkerSpec
from kvrelay.directory import Directory
from kvrelay.errors import STARTUP_FAILED, RankLostError, StartupError, WorkerHungError
from kvrelay.options import GatewayOptions
from kvrelay.tokenizer import import_transformers_without_torch
from kvrelay_gateway.spec import GatewaySpec

logger = logging.getLogger(__name__)

# Defaults that must be set before torch is imported; the operator's own environment wins.
ENVIRONMENT = {
    # torch's threads should spin from one op to the next, but not so long that they starve the
    # compiled kernels' threads, or another worker's.
    "GOMP_SPINCOUNT": "10000",
    # torch's own products would otherwise keep a compiled copy for each length of prompt.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
    "TOKENIZERS_PARALLELISM": "false",  # the gateway brings its own threads
    "TRANSFORMERS_VERBOSITY": "error",
}
if threads := quota_threads():
    ENVIRONMENT["OMP_NUM_THREADS"] = str(threads)


def settle_policy(options: GatewayOptions) -> GatewayOptions:
    if options.scheduling_policy != "lpm" or options.enable_prefix_caching:
        return options
    logger.warning("prefix caching is off, so the scheduling policy is fcfs and not lpm")
    return replace(options, scheduling_policy="fcfs")


def allow_many_connections() -> None:
    """Every waiting request and every peer holds a socket, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def run_service(name: str, spec: GatewaySpec | WorkerSpec, directory: Directory) -> None:
    # Each role imports only what it runs: a gateway no torch, and a worker no HTTP API.
    if isinstance(spec, GatewaySpec):
        import_transformers_without_torch()
        from kvrelay_gateway.server import run_gateway

        await run_gateway(spec, directory)
    else:
        from kvrelay.worker.process import Worker
        from kvrelay_decode.engine import DecodeEngine
        from kvrelay_prefill.engine import PrefillEngine

        engine = PrefillEngine if spec.role == "prefill" else partial(DecodeEngine.equipped, spec)
        await Worker(spec, engine).run(name, directory)


def _log_error(error: Exception) -> None:
    logger.error("error: %s", error)


def run_and_exit(
    service: Coroutine[None, None, None], report: Callable[[StartupError], None] = _log_error
) -> NoReturn:
    status = 0
    try:
        # Not `asyncio.run`: it would restore the default signal handlers, and wait for threads.
        asyncio.new_event_loop().run_until_complete(service)
    except StartupError as error:
        report(error)
        status = STARTUP_FAILED
    except (WorkerHungError, RankLostError) as error:
        _log_error(error)
        status = 1
    except Exception:
        logger.exception("crashed")
        status = 1
    os._exit(status)  # an ordinary exit would wait for threads that are inside torch or a read

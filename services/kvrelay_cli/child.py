"""The entry point of a process that `kvrelay serve` starts.

Its orders come as one line on standard input, which keeps API keys out of `ps`. The launcher holds
that pipe open for life, so its end means that the launcher is gone, however it went.
"""

import asyncio
import logging
import os
import sys
import threading

import msgspec

from kvrelay.engine.spec import WorkerSpec
from kvrelay.errors import StartupError
from kvrelay_cli.logs import STARTUP_FAILED, start_logging
from kvrelay_gateway.spec import GatewaySpec

logger = logging.getLogger("kvrelay_cli.child")


class Launch(msgspec.Struct, frozen=True):
    name: str
    spec: GatewaySpec | WorkerSpec
    directory: str


async def _run(launch: Launch) -> None:
    # Each role imports only what it runs: a worker has no use for HTTP, nor a gateway for Triton.
    if isinstance(launch.spec, GatewaySpec):
        from kvrelay_gateway.server import run_gateway

        await run_gateway(launch.spec)
    else:
        from kvrelay.engine.worker import Worker
        from kvrelay_decode.engine import DecodeEngine
        from kvrelay_prefill.engine import PrefillEngine

        engine = PrefillEngine if launch.spec.role == "prefill" else DecodeEngine
        await Worker(launch.spec, engine).run(launch.name, launch.directory)


def _exit_with_launcher() -> None:
    sys.stdin.buffer.read()
    os._exit(1)


def main() -> None:
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    start_logging(launch.name)
    status = 0
    try:
        asyncio.run(_run(launch))
    except StartupError as error:
        logger.error("error: %s", error)
        status = STARTUP_FAILED
    except Exception:
        logger.exception("crashed")
        status = 1
    os._exit(status)  # an ordinary exit would wait for threads that are inside torch or a read


if __name__ == "__main__":
    main()

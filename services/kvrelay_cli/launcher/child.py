"""The entry point of a process that `kvrelay serve` starts.

Its standard input is a socket to the launcher. Its orders come there as one line, which keeps keys
out of `ps`, and its pulse goes back, or the reason why it cannot start. The launcher holds the
socket open for life, so its end means that the launcher is gone, however it went.
"""

import asyncio
import os
import socket
import sys
import threading
from contextlib import suppress

import msgspec

from kvrelay.config.worker import WorkerSpec
from kvrelay.directory.embedded import EmbeddedDirectory
from kvrelay.errors import StartupError
from kvrelay.heap import begin_loading
from kvrelay.logs import start_logging
from kvrelay_cli.launcher.process import run_and_exit, run_service
from kvrelay_gateway.spec import GatewaySpec

PULSE = b"\0"
PULSE_SECONDS = 0.5


class Launch(msgspec.Struct, frozen=True):
    name: str
    spec: GatewaySpec | WorkerSpec
    directory: str
    environment: dict[str, str] = {}


async def _run(launch: Launch) -> None:
    spec = launch.spec
    fd = spec.directory_fd if isinstance(spec, GatewaySpec) else -1
    directory = EmbeddedDirectory(spec.credentials, endpoint=launch.directory, listening_fd=fd)
    pulse = asyncio.create_task(_send_pulse())
    await run_service(launch.name, spec, directory)
    pulse.cancel()


async def _send_pulse() -> None:
    with suppress(OSError), socket.socket(fileno=os.dup(sys.stdin.fileno())) as launcher:
        while True:
            with suppress(BlockingIOError):
                launcher.send(PULSE, socket.MSG_DONTWAIT)
            await asyncio.sleep(PULSE_SECONDS)


def _tell_launcher(error: StartupError) -> None:
    """Workers mostly fail alike, and the launcher says it once."""
    with suppress(OSError):
        os.write(sys.stdin.fileno(), str(error).encode(errors="replace"))


def _exit_with_launcher() -> None:
    with suppress(ConnectionError):  # a launcher that dies with pulses unread resets the socket
        sys.stdin.buffer.read()
    os._exit(1)


def main() -> None:
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    start_logging(launch.name, launch.spec.cluster.log_level, launch.spec.cluster.log_format)
    begin_loading()
    run_and_exit(_run(launch), _tell_launcher)


if __name__ == "__main__":
    main()

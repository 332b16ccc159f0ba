"""Starts the services, restarts any that dies or freezes, and drains them on a signal."""

import asyncio
import logging
import os
import signal
import socket
import sys
import time
from asyncio.subprocess import Process
from contextlib import suppress

import msgspec

from kvrelay.config.worker import WorkerSpec
from kvrelay.errors import STARTUP_FAILED, StartupError
from kvrelay.options import ClusterOptions
from kvrelay.sharing.broker import DescriptorBroker
from kvrelay_cli.launcher.child import PULSE, PULSE_SECONDS, Launch
from kvrelay_cli.launcher.process import ENVIRONMENT
from kvrelay_gateway.spec import GatewaySpec

logger = logging.getLogger(__name__)

MAX_RESTART_DELAY_SECONDS = 30.0
STABLE_SECONDS = 30.0  # a process that lived this long is restarted with no delay
EXIT_GRACE_SECONDS = 5.0
OUT_OF_MEMORY = "; if the host ran out of memory, --prefill 0 or --quantization needs less"
HANG_SECONDS = ClusterOptions().hang_timeout_seconds


class Supervisor:
    def __init__(
        self,
        launches: list[Launch],
        drain_timeout: float,
        hang_timeout: float = HANG_SECONDS,
        broker: DescriptorBroker | None = None,
    ) -> None:
        self._launches = launches
        self._broker = broker
        self._drain_timeout = drain_timeout
        self._hang_timeout = hang_timeout
        self._processes: dict[str, Process] = {}
        self._lifelines: dict[str, socket.socket] = {}  # a child exits when its own is closed
        self._is_ready = False
        self._stopping = asyncio.Event()

    async def run(self, ready_fd: int, banner: str) -> None:
        """Returns once drained. Raises StartupError if a child ends before all are ready."""
        loop = asyncio.get_running_loop()
        if self._broker:
            self._broker.start()
        loop.add_reader(ready_fd, self._on_ready, ready_fd, banner)
        for signum in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(signum, self._on_signal)
        jobs = *map(self._keep_alive, self._launches), self._stopping.wait()
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await self._stop()

    def _on_ready(self, ready_fd: int, banner: str) -> None:
        os.read(ready_fd, 1)
        self._is_ready = True
        print(banner, flush=True)

    def _on_signal(self) -> None:
        if self._stopping.is_set():
            self._drain_timeout = 0
        else:
            logger.info("finishing the requests in hand; signal again to stop at once")
            self._stopping.set()

    async def _keep_alive(self, launch: Launch) -> None:
        delay = 0.0
        while True:
            started = time.monotonic()
            process, lifeline = await _spawn(launch)
            self._processes[launch.name], self._lifelines[launch.name] = process, lifeline
            reason = await self._wait_or_kill(launch.name, process, lifeline)
            status = await process.wait()
            lifeline.close()
            ending = f"{launch.name} {_describe(status)}"
            if not self._is_ready:
                hint = OUT_OF_MEMORY if status == -signal.SIGKILL else ""
                raise StartupError(reason or f"{ending} while starting{hint}")
            ending += f" ({reason})" if reason else ""
            if time.monotonic() - started > STABLE_SECONDS or status <= 0:
                delay = 0
            logger.warning("%s; restarting it%s", ending, f" in {delay:g} s" if delay else "")
            await asyncio.sleep(delay)
            delay = min(2 * delay or 1, MAX_RESTART_DELAY_SECONDS)

    async def _wait_or_kill(self, name: str, process: Process, lifeline: socket.socket) -> str:
        """Returns the child's last words, if it had any.

        A process that is stopped or deadlocked cannot notice that itself, but its pulse ends.
        """
        words = b""
        missed: int | None = None  # until the first pulse, which follows the slow imports
        while process.returncode is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(PULSE_SECONDS):
                    await process.wait()
            try:
                words += lifeline.recv(2**16).replace(PULSE, b"")
                missed = 0
            except (BlockingIOError, ConnectionError):
                missed = None if missed is None else missed + 1
            if missed and missed * PULSE_SECONDS > self._hang_timeout:
                logger.warning("%s has been frozen for %g s", name, self._hang_timeout)
                _signal([process], signal.SIGKILL)
                await process.wait()
        return words.decode(errors="replace")

    async def _stop(self) -> None:
        """The gateway goes first, since its requests need the workers until they end."""
        if not self._is_ready:
            self._drain_timeout = 0
        for kind in (GatewaySpec, WorkerSpec):
            names = {launch.name for launch in self._launches if isinstance(launch.spec, kind)}
            await self._end([each for name, each in self._processes.items() if name in names])

    async def _end(self, processes: list[Process]) -> None:
        _signal(processes, signal.SIGTERM)
        started = time.monotonic()
        while (
            self._drain_timeout
            and time.monotonic() - started < self._drain_timeout + EXIT_GRACE_SECONDS
            and any(process.returncode is None for process in processes)
        ):
            await asyncio.sleep(0.05)
        _signal(processes, signal.SIGKILL)
        for process in processes:
            await process.wait()


async def _spawn(launch: Launch) -> tuple[Process, socket.socket]:
    spec, inherited = launch.spec, []
    if isinstance(spec, GatewaySpec):
        inherited = [spec.http_fd, spec.directory_fd, spec.ready_fd]
    elif spec.tokenizer_fd is not None:
        inherited = [spec.tokenizer_fd]
    lifeline, theirs = socket.socketpair()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "kvrelay_cli.launcher.child", launch.name),
        stdin=theirs.fileno(),
        env=ENVIRONMENT | dict(os.environ) | launch.environment,
        pass_fds=inherited,
        start_new_session=True,  # Ctrl-C reaches only the supervisor, which orders the stop
    )
    theirs.close()
    lifeline.setblocking(False)
    with suppress(ConnectionError):  # it has died already, which the caller will see
        await asyncio.get_running_loop().sock_sendall(lifeline, msgspec.json.encode(launch) + b"\n")
    return process, lifeline


def _signal(processes: list[Process], signum: signal.Signals) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            process.send_signal(signum)


def _describe(status: int) -> str:
    if status < 0:
        return f"was ended by {signal.Signals(-status).name}"
    return "failed" if status == STARTUP_FAILED else f"exited with status {status}"

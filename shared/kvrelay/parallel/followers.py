"""Rank 0's hold on the other ranks' processes. If any of them ends, so does the whole worker."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

import msgspec
import torch

from kvrelay.engine.spec import WorkerSpec
from kvrelay.errors import RankLostError
from kvrelay.parallel.commands import Command, Join
from kvrelay.parallel.group import join_group

logger = logging.getLogger(__name__)


class Followers:
    def __init__(self, spec: WorkerSpec, device: torch.device) -> None:
        size = spec.options.tensor_parallel_size
        self._processes = [_start(rank) for rank in range(1, size)]
        with tempfile.TemporaryDirectory(prefix="kvrelay-") as folder:
            rendezvous = str(Path(folder, "ranks"))
            for rank, process in enumerate(self._processes, 1):
                _write(process, _line(Join(spec, rank, rendezvous, os.getpid())))
            self.shard = join_group(0, size, rendezvous, device)

    def tell(self, command: Command) -> None:
        line = _line(command)
        for process in self._processes:
            _write(process, line)


def _start(rank: int) -> subprocess.Popen[bytes]:
    """From a thread that never ends: a follower is killed when the thread that started it does."""
    started: Future[subprocess.Popen[bytes]] = Future()

    def watch() -> None:
        command = sys.executable, "-P", "-m", "kvrelay.parallel.follow", f"rank-{rank}"
        try:
            # In a session of its own, so that Ctrl-C leaves it to serve while rank 0 drains.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(process)
        logger.error("error: rank %d ended with status %d", rank, process.wait())
        os._exit(1)  # the step loop may be inside a collective that will never return

    threading.Thread(target=watch, name=f"rank-{rank}", daemon=True).start()
    return started.result()


def _line(command: Command) -> bytes:
    return msgspec.json.encode(command) + b"\n"


def _write(process: subprocess.Popen[bytes], line: bytes) -> None:
    assert process.stdin is not None
    try:
        process.stdin.write(line)
        process.stdin.flush()
    except BrokenPipeError as error:
        raise RankLostError("another rank has ended") from error

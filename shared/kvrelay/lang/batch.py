"""Keeps a bounded number of programs running, and gives their states in order."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

from tqdm.auto import tqdm

from kvrelay.lang.state import State


def run_in_window(
    starts: Iterator[tuple[State, Future[None]]],
    window: int,
    total: int | None,
    shows_progress: bool,
    most_held: float = math.inf,
) -> Iterator[State]:
    """Taking from `starts` starts a program. Leaving early cancels those that still run.

    `most_held` bounds the states that have finished and wait behind a slow one, and the running.
    """
    if window < 1:
        raise ValueError("max_concurrency and num_threads must be at least 1")
    started: deque[tuple[State, Future[None]]] = deque()
    running: set[Future[None]] = set()
    try:
        with tqdm(total=total, unit="program", disable=not shows_progress) as bar:
            while True:
                while len(running) < window and len(started) < most_held:
                    if not (program := next(starts, None)):
                        break
                    started.append(program)
                    running.add(program[1])
                if not running:
                    return
                done, running = wait(running, return_when=FIRST_COMPLETED)
                bar.update(len(done))
                while started and started[0][1] not in running:
                    yield started.popleft()[0]
    finally:
        for state, settled in started:
            if not settled.done():
                state.cancel()

"""Event loops on threads of their own, so that programs work from plain code and in notebooks."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundLoop:
    """Starts on first use, and again in a forked child, which inherits no threads."""

    _loop: asyncio.AbstractEventLoop | None

    def __init__(self, name: str) -> None:
        self._name = name
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(
                    target=self._loop.run_forever, name=self._name, daemon=True
                ).start()
            return self._loop

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._loop = None


CALLS = BackgroundLoop("kvrelay-calls")
# Apart from the calls, so that an async program that does block on a value still gets it.
PROGRAMS = BackgroundLoop("kvrelay-programs")


def promise() -> Future[Any]:
    """A future that several may wait for, since none of them can cancel it by giving up."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future

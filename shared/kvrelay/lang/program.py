"""`@function`, and the ways to run a program."""

import asyncio
import functools
import inspect
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor as ThreadPool
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, overload

from kvrelay.lang import settings
from kvrelay.lang.backends.base import Backend, default_backend
from kvrelay.lang.batch import run_in_window
from kvrelay.lang.executor import Executor, Run
from kvrelay.lang.loops import PROGRAMS, promise
from kvrelay.lang.state import State

AUTO_THREADS = 64
MAX_CONCURRENCY = 256
HELD_WINDOWS = 4


class Program:
    def __init__(
        self,
        body: Callable[..., Any],
        num_api_spec_tokens: int | None = None,
        bound: Mapping[str, Any] | None = None,
    ) -> None:
        functools.update_wrapper(self, body)
        self.func, self.num_api_spec_tokens, self._bound = body, num_api_spec_tokens, bound or {}
        self._signature = inspect.signature(body)
        self._is_async = inspect.iscoroutinefunction(body)
        if not self._signature.parameters:
            raise TypeError("a program's first parameter must be its state")

    def bind(self, **arguments: Any) -> "Program":
        self._signature.bind_partial(None, **arguments)
        return Program(self.func, self.num_api_spec_tokens, {**self._bound, **arguments})

    def run(
        self, *args: Any, backend: Backend | None = None, stream: bool = False, **kwargs: Any
    ) -> State:
        """Returns once it has finished, or with `stream` at once.

        A keyword that is no parameter of the program is a default setting of its calls. An error
        in the program's own code is raised here, unless it streams; a call's, where it is read.
        """
        launch = self._prepare(args, kwargs, backend, stream)
        if self._is_async:
            PROGRAMS.submit(launch.run_async())
        elif stream:
            threading.Thread(target=launch.run, name="kvrelay-program", daemon=True).start()
        else:
            launch.run()
        if not stream:
            try:
                launch.body.result()
                launch.state.error()
            except BaseException:
                launch.state.cancel()
                raise
        return launch.state

    __call__ = run

    async def run_async(self, *args: Any, backend: Backend | None = None, **kwargs: Any) -> State:
        """`run` that does not block. An async program runs on the caller's loop."""
        launch = self._prepare(args, kwargs, backend, stream=False)
        try:
            await (launch.run_async() if self._is_async else asyncio.to_thread(launch.run))
            launch.body.result()
            await asyncio.wrap_future(launch.settled())
        except BaseException:
            launch.state.cancel()
            raise
        return launch.state

    def run_batch(
        self,
        batch: Iterable[Mapping[str, Any] | Sequence[Any]],
        *,
        backend: Backend | None = None,
        progress_bar: bool = False,
        max_concurrency: int = MAX_CONCURRENCY,
        num_threads: int | str = "auto",
        generator_style: bool = False,
        **defaults: Any,
    ) -> Any:
        """The states in order: a list, or with `generator_style` an iterator that keeps none.

        A program that fails stops no other; its state raises when it is read. A thread is needed
        only while a plain program's own code runs or waits for a value.
        """
        total = len(batch) if isinstance(batch, Sequence) else None
        threads = AUTO_THREADS if num_threads == "auto" else int(num_threads)
        window = max_concurrency if num_threads == "auto" else threads

        held = HELD_WINDOWS * window if generator_style else math.inf

        def start(pool: ThreadPool) -> Iterator[tuple[State, Future[None]]]:
            for each in batch:
                args, kwargs = ((), each) if isinstance(each, Mapping) else (each, {})
                launch = self._prepare(args, {**defaults, **kwargs}, backend, stream=False)
                if self._is_async:
                    PROGRAMS.submit(launch.run_async())
                else:
                    pool.submit(launch.run)
                yield launch.state, launch.settled()

        def states() -> Iterator[State]:
            with ThreadPoolExecutor(threads, thread_name_prefix="kvrelay-program") as pool:
                yield from run_in_window(start(pool), window, total, progress_bar, held)

        return states() if generator_style else list(states())

    def _prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], backend: Backend | None, stream: bool
    ) -> "_Launch":
        names = (kwargs.keys() & settings.NAMES) - self._signature.parameters.keys()
        defaults = settings.choose({name: kwargs[name] for name in names})
        own = {**self._bound, **{name: kwargs[name] for name in kwargs if name not in names}}
        run = Run(backend or default_backend(), stream, self.num_api_spec_tokens)
        state = State(executor := Executor(run, defaults))
        self._signature.bind(state, *args, **own)  # a wrong call fails here, even if it streams
        return _Launch(state, executor, functools.partial(self.func, state, *args, **own))


class _Launch:
    """A launch is one run of a program's own code."""

    def __init__(self, state: State, executor: Executor, call: Callable[[], Any]) -> None:
        self.body = promise()
        self.state = state.seen_from_outside(self.body)
        self._executor, self._call = executor, call

    def run(self) -> None:
        try:
            self.body.set_result(self._call())
        except BaseException as error:
            self.body.set_exception(error)

    async def run_async(self) -> None:
        try:
            self.body.set_result(await self._call())
        except BaseException as error:
            self.body.set_exception(error)

    def settled(self) -> Future[None]:
        """Done once the code has returned and the state's calls have ended, well or not."""
        # Not through the state, which would then be in a cycle with its future and be freed late.
        settled, snapshot = promise(), self._executor.snapshot
        self.body.add_done_callback(
            lambda _: snapshot().add_done_callback(lambda _: settled.set_result(None))
        )
        return settled


@overload
def function(body: Callable[..., Any], /) -> Program: ...
@overload
def function(
    *, num_api_spec_tokens: int | None = None
) -> Callable[[Callable[..., Any]], Program]: ...
def function(
    body: Callable[..., Any] | None = None, /, *, num_api_spec_tokens: int | None = None
) -> Any:
    """Makes a program of a plain or async function whose first parameter is the state."""
    make = functools.partial(Program, num_api_spec_tokens=num_api_spec_tokens)
    return make(body) if body else make

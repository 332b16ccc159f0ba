"""A program's state, and groups of its forks.

Appending only queues work. Each variable is a future from the moment that its expression is
appended, so forking and joining need not wait either.
"""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from hashlib import sha256
from typing import Any, Literal, Self

from kvrelay.lang.backends.base import Usage
from kvrelay.lang.executor import Executor, Value
from kvrelay.lang.expressions import Begin, End, Expression, Gen, Role, Select, message, parts_of
from kvrelay.lang.loops import promise
from kvrelay.lang.transcript import Message, Transcript

Appendable = Expression | str


class State:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._variables: dict[str, Future[Value]] = {}
        self._num_forks = 0
        self._body: Future[Any] | None = None  # the program's end, for a reader outside it

    def seen_from_outside(self, body: Future[Any]) -> Self:
        """The same state, for a caller: its reads also wait for the program to return."""
        view = copy.copy(self)
        view._body = body
        return view

    def __iadd__(self, more: Appendable) -> Self:
        for part in parts_of(more):
            result = self._executor.submit(partial(self._executor.perform, part))
            if isinstance(part, Gen | Select) and part.name is not None:
                self._variables[part.name] = result
        return self

    def system(self, content: Appendable | None = None) -> Any:
        """Appends a message, or with no content is a `with` block that makes one."""
        return self._message("system", content)

    def user(self, content: Appendable | None = None) -> Any:
        return self._message("user", content)

    def assistant(self, content: Appendable | None = None) -> Any:
        return self._message("assistant", content)

    @contextmanager
    def var_scope(self, name: str) -> Iterator[None]:
        """Makes a variable of all the text that the block appends."""
        before = self._snapshot()
        yield

        async def read() -> Value:
            text = self._executor.transcript.text[len(before.result().text) :]
            return Value(text, text=text)

        self._variables[name] = self._executor.submit(read)

    def __getitem__(self, name: str) -> Any:
        """Waits for the value, and raises whatever kept it from being made."""
        return self._variable(name).result().value

    def __setitem__(self, name: str, value: Any) -> None:
        (known := promise()).set_result(Value(value, text=str(value)))
        self._variables[name] = known

    def __contains__(self, name: str) -> bool:
        if self._body and name not in self._variables:
            wait([self._body])
        return name in self._variables

    get_var, set_var = __getitem__, __setitem__

    async def get(self, name: str) -> Any:
        """`s[name]` for async programs, which lets the others run meanwhile."""
        if self._body:
            await _signal_of(self._body)
        return (await asyncio.wrap_future(self._variable(name))).value

    def get_meta_info(self, name: str) -> Any:
        return self._variable(name).result().meta_info

    def text(self) -> str:
        return self._finished().text

    def messages(self) -> list[Message]:
        return copy.deepcopy(self._finished().all_messages())

    def sync(self) -> None:
        """Waits for all that has been appended."""
        self._finished()

    def __await__(self) -> Generator[Any, None, Self]:
        """`sync` for async code."""
        if self._body:
            yield from asyncio.wrap_future(self._body).__await__()
        yield from asyncio.wrap_future(self._snapshot()).__await__()
        return self

    def error(self) -> BaseException | None:
        """Waits as `sync` does, and returns what that would raise."""
        return (self._body and self._body.exception()) or self._snapshot().exception()

    @property
    def ret_value(self) -> Any:
        return self._body.result() if self._body else None

    @property
    def usage(self) -> Usage:
        """Counts the whole run so far, forks included."""
        return self._executor.run.usage

    def cancel(self) -> None:
        """Ends the run's calls, those of its forks too. What they were to make raises."""
        self._executor.run.cancel()

    def text_iter(self, var_name: str | None = None) -> Iterator[str]:
        """The text, or one variable's, in pieces as it comes."""
        for each in self._follow(var_name):
            if isinstance(each, str):
                yield each
            else:
                wait(each, return_when=FIRST_COMPLETED)

    async def text_async_iter(
        self, var_name: str | None = None, return_meta_data: bool = False
    ) -> AsyncIterator[Any]:
        """With `return_meta_data`, it pairs each piece with None, or last with the meta info."""
        for each in self._follow(var_name):
            if not isinstance(each, str):
                await asyncio.wait([*map(_signal_of, each)], return_when=FIRST_COMPLETED)
            elif return_meta_data:
                done = self._variables.get(var_name or "")
                yield each, done.result().meta_info if done and done.done() else None
            else:
                yield each

    def fork(self, size: int = 1) -> "Forks":
        """Copies that go on from here side by side. The server computes their common text once."""
        return Forks(self, [self._fork() for _ in range(size)])

    @contextmanager
    def copy(self) -> Iterator["State"]:
        """Makes one fork, whose new variables this state gets at the end of the block."""
        forks, own = self.fork(1), dict(self._variables)
        yield forks[0]
        forks.join()
        self._variables.update(own)

    def _message(
        self, role: Role, content: Appendable | None
    ) -> Expression | AbstractContextManager[None]:
        @contextmanager
        def block() -> Iterator[None]:
            self.__iadd__(Expression(Begin(role)))
            yield
            self.__iadd__(Expression(End(role)))

        if content is None:
            return block()
        self.__iadd__(message(role, content))
        return Expression()  # so that `s += s.user(...)` appends it only once

    def _fork(self) -> "State":
        parent, before = self._executor, self._snapshot()
        self._num_forks += 1
        defaults = dict(parent.defaults)
        if "seed" in defaults:  # or all forks would draw the same tokens
            digest = sha256(f"{defaults['seed']}/{self._num_forks}".encode()).digest()
            defaults["seed"] = int.from_bytes(digest[:4])
        child = State(executor := Executor(parent.run, defaults))
        child._variables.update(self._variables)

        async def inherit() -> None:
            executor.transcript = await asyncio.wrap_future(before)

        executor.submit(inherit)
        return child

    def _snapshot(self) -> Future[Transcript]:
        return self._executor.snapshot()

    def _finished(self) -> Transcript:
        if self._body:
            self._body.result()
        return self._snapshot().result()

    def _variable(self, name: str) -> Future[Value]:
        if self._body:  # the program may yet set it, or set it again
            wait([self._body])
            if name not in self._variables:
                self._body.result()
        if name not in self._variables:
            raise KeyError(f"no variable {name!r}; there are: {', '.join(self._variables)}")
        return self._variables[name]

    def _follow(self, name: str | None) -> Iterator[str | list[Future[Any]]]:
        """Yields more text, or futures of which one must be done before there can be more."""
        executor, sent = self._executor, 0
        end: Future[Any] | None = None
        while True:
            changed, is_running = executor.changed, self._body and not self._body.done()
            if not end and name is not None and name in self._variables:
                end = self._variables[name]
            elif not end and not is_running:
                end = self._snapshot() if name is None else self._variable(name)
            is_over = bool(end and end.done())
            if name is None:
                text = executor.transcript.text
            elif end and is_over:
                text = end.result().text
            else:
                step, text = executor.streaming
                text = text if end and step is end else ""
            if text[sent:]:
                yield text[sent:]
                sent = len(text)
            if is_over:
                if name is None:
                    self._finished()
                return
            yield [changed, *filter(None, [end or self._body])]


class Forks(Sequence[State]):
    def __init__(self, parent: State, children: list[State]) -> None:
        self._parent, self._children = parent, children
        self._inherited, self._start = dict(parent._variables), parent._snapshot()

    def __len__(self) -> int:
        return len(self._children)

    def __getitem__(self, index: Any) -> Any:
        return self._children[index]

    def __setitem__(self, index: int, state: State) -> None:
        """This serves only `forks[i] += ...`, which stores what it has just read."""
        if state is not self._children[index]:
            raise TypeError("a fork cannot be replaced")

    def __iadd__(
        self, more: Appendable | Sequence[Appendable] | Callable[[int], Appendable]
    ) -> Self:
        """Adds one thing to all forks, or to each its own, from a list or by its index."""
        if isinstance(more, Expression | str):
            more = [more] * len(self)
        elif callable(more):
            more = list(map(more, range(len(self))))
        if len(more) != len(self):
            raise ValueError(f"{len(more)} expressions cannot go to {len(self)} forks")
        for child, each in zip(self._children, more, strict=True):
            child += each
        return self

    def join(
        self, mode: Literal["gather_variable", "concate_and_append"] = "gather_variable"
    ) -> None:
        """The parent gets a list for each variable that the forks have set, or else their text."""
        if mode not in ("gather_variable", "concate_and_append"):
            raise ValueError(f"unknown mode of join {mode!r}")
        executor, ends = self._parent._executor, [child._snapshot() for child in self._children]

        async def wait_for_all() -> None:
            for end in ends:
                transcript = await asyncio.wrap_future(end)
                if mode == "concate_and_append":
                    for part in transcript.parts_from(len(self._start.result().text)):
                        await executor.perform(part)

        async def gather(results: list[Future[Value]]) -> Value:
            return Value([each.result().value for each in results])

        executor.submit(wait_for_all)
        made: dict[str, list[Future[Value]]] = {}
        for child in self._children if mode == "gather_variable" else ():
            for name, result in child._variables.items():
                if result is not self._inherited.get(name):
                    made.setdefault(name, []).append(result)
        for name, results in made.items():
            self._parent._variables[name] = executor.submit(partial(gather, results))


def _signal_of(future: Future[Any]) -> asyncio.Future[None]:
    """Done when `future` is, and with no error of its own to be left unretrieved."""
    signal = promise()
    future.add_done_callback(lambda _: signal.set_result(None))
    return asyncio.wrap_future(signal)

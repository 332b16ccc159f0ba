"""Runs one state's steps in order, on the loop that makes every call."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvrelay.lang.backends.base import Backend, Usage
from kvrelay.lang.errors import BackendError
from kvrelay.lang.expressions import Begin, End, Gen, Part, Picture, Select
from kvrelay.lang.loops import CALLS, promise
from kvrelay.lang.settings import DEFAULT_MAX_TOKENS, DEFAULT_SCHEMA_TOKENS, Chosen
from kvrelay.lang.speculation import Surplus, can_speculate
from kvrelay.lang.transcript import Transcript
from kvrelay.lang.typed import parse_as


class Value(NamedTuple):
    value: Any
    meta_info: dict[str, Any] | None = None
    text: str = ""  # as it was appended


@dataclass(eq=False)
class Run:
    """A run holds what a program's state shares with all of its forks."""

    backend: Backend
    is_streamed: bool
    num_api_spec_tokens: int | None

    def __post_init__(self) -> None:
        self.usage = Usage()
        self.is_cancelled = False
        self.tasks: set[asyncio.Task[None]] = set()

    def cancel(self) -> None:
        def cancel_tasks() -> None:
            self.is_cancelled = True
            for task in self.tasks:
                task.cancel()

        CALLS.loop.call_soon_threadsafe(cancel_tasks)


class Executor:
    """`submit` may be called from any thread. Only the loop writes the attributes."""

    def __init__(self, run: Run, defaults: Chosen) -> None:
        self.run, self.defaults = run, defaults
        self.transcript = Transcript()
        self.streaming: tuple[Future[Any] | None, str] = None, ""  # a step, and its text so far
        self.changed = promise()  # is replaced each time that it is fulfilled
        self._error: BaseException | None = None
        self._steps: deque[tuple[Callable[[], Awaitable[Any]], Future[Any]]] = deque()
        self._surplus: Surplus | None = None

    def submit(self, step: Callable[[], Awaitable[Any]]) -> Future[Any]:
        """Once a step has failed, every later one fails with the same error."""
        CALLS.loop.call_soon_threadsafe(self._enqueue, step, result := promise())
        return result

    def snapshot(self) -> Future[Transcript]:
        """Returns the state as it will be after the steps that have been submitted so far."""

        async def read() -> Transcript:
            return self.transcript

        return self.submit(read)

    async def perform(self, part: Part) -> Value | None:
        match part:
            case str():
                self.transcript = self.transcript.append(part)
            case Picture():
                self.transcript = self.transcript.show(part)
            case Begin(role):
                self.transcript = self.transcript.begin(role, self.run.backend.frames)
            case End(role):
                self.transcript = self.transcript.end(role, self.run.backend.frames)
            case Gen():
                return await self._generate(part)
            case Select():
                return await self._select(part)
        return None

    def _enqueue(self, step: Callable[[], Awaitable[Any]], result: Future[Any]) -> None:
        self._steps.append((step, result))
        if len(self._steps) == 1:
            # It lists itself once it runs: cancelled sooner, it would leave its steps unanswered.
            CALLS.loop.create_task(self._work())

    async def _work(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.run.tasks.add(task)
        while self._steps:
            step, result = self._steps[0]
            try:
                if self.run.is_cancelled:
                    raise asyncio.CancelledError
                if not self._error:
                    result.set_result(await step())
            except asyncio.CancelledError:
                self._error = self._error or BackendError("the program was cancelled")
            except Exception as error:
                self._error = error
            if self._error:
                result.set_exception(self._error)
            self._steps.popleft()
            self._announce()
        self.run.tasks.remove(task)

    def _announce(self) -> None:
        fulfilled, self.changed = self.changed, promise()
        fulfilled.set_result(None)

    def _bill(self, usage: Usage) -> None:
        self.run.usage += usage
        self.run.backend.usage += usage

    async def _generate(self, gen: Gen) -> Value:
        limit = DEFAULT_MAX_TOKENS if gen.schema is None else DEFAULT_SCHEMA_TOKENS
        settings = {"max_tokens": limit} | self.defaults | gen.settings
        before = self.transcript

        def show(piece: str) -> None:
            self.transcript = self.transcript.append(piece)
            self.streaming = self._steps[0][1], self.transcript.text[len(before.text) :]
            self._announce()

        if (
            self.run.num_api_spec_tokens
            and can_speculate(settings)
            and (value := await self._speculate(settings))
        ):
            self.transcript = before.append(value.text)
            return value
        is_streamed = self.run.is_streamed and settings.get("n", 1) == 1
        completion = await self.run.backend.generate(
            before, settings, show if is_streamed else None
        )
        self._bill(completion.usage)
        self.transcript = before.append(completion.texts[0])
        values: list[Any] = completion.texts
        if gen.schema is not None:
            if not completion.has_ended:
                raise ValueError(
                    f"{gen.name} was cut at {settings['max_tokens']} tokens; raise max_tokens"
                )
            values = [parse_as(gen.schema, each) for each in values]
        return Value(
            values if len(values) > 1 else values[0], completion.meta_info, completion.texts[0]
        )

    async def _speculate(self, settings: Chosen) -> Value | None:
        if self._surplus and (taken := self._surplus.take(self.transcript, settings)):
            self._bill(taken[1])
        else:
            backend, tokens = self.run.backend, self.run.num_api_spec_tokens or 0
            self._surplus = await Surplus.fetch(backend, self.transcript, settings, tokens)
            self._bill(self._surplus.completion.usage)
            if not (taken := self._surplus.take(self.transcript, settings)):
                return None
        return Value(taken[0], self._surplus.completion.meta_info, taken[0])

    async def _select(self, select: Select) -> Value:
        backend, unconditional = self.run.backend, None
        scored, usage = await backend.score(self.transcript, select.choices)
        self._bill(usage)
        if select.method.needs_unconditional:
            unconditional, usage = await backend.score_alone(scored)
            self._bill(usage)
        choice, meta_info = select.method.decide(select.choices, scored, unconditional)
        self.transcript = self.transcript.append(choice)
        return Value(choice, meta_info, choice)

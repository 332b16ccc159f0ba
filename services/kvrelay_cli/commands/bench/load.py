"""Sends a plan's requests, and notes when each part of each reply comes."""

import asyncio
import itertools
import time
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from kvrelay_cli.commands.bench.options import RequestOptions
from kvrelay_cli.commands.bench.prompts import History
from kvrelay_cli.commands.bench.workloads import Piece, Plan, Turn
from kvrelay_cli.remote import Choice, Remote, RemoteError, Usage

TICK_SECONDS = 0.02


@dataclass
class Record:
    """A record is of one request. Times are `time.perf_counter`'s."""

    planned_input: int
    planned_output: int
    sent_at: float
    chunks_at: "array[float]" = field(default_factory=lambda: array("d"))
    finished_at: float = 0.0
    first_chunk_tokens: int = 1
    streamed_tokens: int = 0  # by the chunks' ids, or one for each chunk that has none
    has_ids: bool = False
    usage: Usage | None = None
    error: RemoteError | None = None

    @property
    def output_tokens(self) -> int:
        return self.usage.completion_tokens if self.usage else self.streamed_tokens

    def note(self, choice: Choice, now: float) -> int:
        """Returns how many tokens the chunk is known to hold."""
        if choice.finish_reason:
            self.finished_at = now
        delta = choice.delta
        if not (choice.token_ids or choice.text or delta.content or delta.thought):
            # A token can have no text. But a role or a finish reason often comes by itself.
            is_only_chunk = choice.finish_reason and not self.chunks_at
            if (delta.role or choice.finish_reason) and not is_only_chunk:
                return 0
        count = len(choice.token_ids or ()) or 1
        if not self.chunks_at:
            self.first_chunk_tokens, self.has_ids = count, bool(choice.token_ids)
        self.chunks_at.append(now)
        self.streamed_tokens += count
        return count


class Load:
    """A load is one run of a plan. If it is cancelled, it keeps the requests that had ended."""

    def __init__(
        self, remote: Remote, plan: Plan, options: RequestOptions, fields: dict[str, Any]
    ) -> None:
        self.plan = plan
        self.records: list[Record] = []
        self.cold_records: list[Record] = []
        self.seconds = self.cpu_seconds = 0.0
        self.lags: list[float] = []  # how late this process was, each time that it meant to wake
        self.on_progress: Callable[[int], object] = lambda tokens: None
        self._remote, self._options, self._fields = remote, options, fields

    async def run(self) -> None:
        async with asyncio.TaskGroup() as background:
            endless = list(map(background.create_task, [self._disturb(background), self._tick()]))
            started_at, cpu_at = time.perf_counter(), time.process_time()
            try:
                await self._send_all(started_at)
            finally:
                self.seconds = time.perf_counter() - started_at
                self.cpu_seconds = time.process_time() - cpu_at
                for task in endless:
                    task.cancel()

    async def _send_all(self, started_at: float) -> None:
        plan = self.plan
        async with asyncio.TaskGroup() as group:
            if plan.arrivals:
                for arrival, turns in zip(plan.arrivals, plan.conversations, strict=True):
                    await asyncio.sleep(started_at + arrival - time.perf_counter())
                    group.create_task(self._converse(turns))
            else:
                waiting = iter(plan.conversations)
                for _ in plan.conversations[: plan.shape.concurrency]:
                    group.create_task(self._keep_busy(waiting))

    async def _keep_busy(self, waiting: Iterator[list[Turn]]) -> None:
        for turns in waiting:
            await self._converse(turns)

    async def _converse(self, turns: list[Turn]) -> None:
        history = self._history()
        for turn in turns:
            record = await self._send(history, turn, self.on_progress)
            self.records.append(record)
            self.on_progress(max(0, turn.output_tokens - record.streamed_tokens))

    async def _disturb(self, group: asyncio.TaskGroup) -> None:
        length, every = self.plan.shape.cold_prompt_tokens, self.plan.shape.cold_prompt_seconds
        if not (length and every):
            return

        async def send(turn: Turn) -> None:
            self.cold_records.append(await self._send(self._history(), turn, lambda _: None))

        for index in itertools.count():
            await asyncio.sleep(every)
            group.create_task(send(Turn([Piece(f"cold {index}", length)], 1)))

    async def _tick(self) -> None:
        while True:
            due = time.perf_counter() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self.lags.append(max(0, time.perf_counter() - due))

    def _history(self) -> History:
        return History(self.plan.salt, self._options, self._fields)

    async def _send(
        self, history: History, turn: Turn, on_tokens: Callable[[int], object]
    ) -> Record:
        body = history.ask(turn)
        record = Record(history.num_tokens, turn.output_tokens, time.perf_counter())
        texts: list[str] = []
        ids: list[int] = []
        try:
            async for chunk in self._remote.stream(history.path, body):
                record.usage = chunk.usage or record.usage
                for choice in chunk.choices or ():
                    on_tokens(record.note(choice, time.perf_counter()))
                    texts.append(choice.text or choice.delta.content or "")
                    ids += choice.token_ids or ()
        except RemoteError as error:
            record.error = error.with_traceback(None)  # whose frames hold the prompt
        history.hear(turn, "".join(texts), ids)
        return record

"""A request in progress: its jobs, and the one way to consume their events."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

from kvrelay.protocol.messages import PromptReport, Update
from kvrelay.tracing import Span
from kvrelay_gateway.cluster.jobs import Cluster
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.formats.vocabulary import Vocabulary
from kvrelay_gateway.input.processor import ENTRY_BYTES, ProcessedRequest
from kvrelay_gateway.output.events import Event
from kvrelay_gateway.output.processor import OutputProcessor
from kvrelay_gateway.scheduling.job import Job, ignore_update

# It is given a choice's index, and that choice's latest events.
Consumer = Callable[[int, list[Event]], None]


class Usage(NamedTuple):
    """A prompt counts once, however many choices share it."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Reply:
    """Entering submits the jobs. Leaving, in any way, cancels those that still run."""

    def __init__(
        self, cluster: Cluster, request: ProcessedRequest, model: str, vocabulary: Vocabulary
    ) -> None:
        self.id, self.jobs = request.id, request.jobs
        self.model, self.vocabulary = model, vocabulary
        self._cluster, self._n = cluster, request.choices_per_prompt
        self._outputs = [
            OutputProcessor(job, vocabulary, request.rules[index // self._n])
            for index, job in enumerate(self.jobs)
        ]
        self._unfinished = len(self.jobs)
        self.error: ApiError | None = None
        self._consumer: Consumer | None = None
        self._early: list[tuple[int, Update | ApiError]] = []  # came before there was a consumer
        self._has_heard = asyncio.Event()
        self._ended: asyncio.Future[None] = asyncio.Future()
        self._final_stats: dict[str, Any] | None = None

    def __enter__(self) -> Self:
        for index, job in enumerate(self.jobs):
            job.listener = partial(self._on_update, index)
        self._cluster.submit(self.jobs)
        return self

    def __exit__(self, *_: object) -> None:
        self._cluster.cancel(self.jobs)
        for job in self.jobs:  # a cycle would keep the prompts after their budget was given back
            job.listener = ignore_update
        metrics = self._cluster.metrics
        metrics.requests(self._outcome()).inc()
        metrics.output_tokens.inc(self.usage().completion_tokens)
        stats = self.stats()
        for name, counter in metrics.shortcuts.items():
            if stats[name]:
                counter.inc(stats[name])

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    @property
    def fingerprint(self) -> str | None:
        """It names the weights, which are known once a job has started."""
        fingerprint = self.jobs[0].pin.fingerprint
        return fingerprint.name if fingerprint else None

    @property
    def event_bytes(self) -> int:
        """Estimates the memory of one of its events. Most tokens make two."""
        alternatives = self.jobs[0].sampling.top_logprobs
        return ENTRY_BYTES * (1 if alternatives is None else 2 + alternatives // 2)

    async def wait_until_accepted(self) -> None:
        """Waits for a worker's first answer, and raises it if it is an error."""
        await self._has_heard.wait()
        if isinstance(first := self._early[0][1], ApiError):
            self.error = first
            raise first

    async def consume(self, consumer: Consumer) -> None:
        """Returns once every choice has finished, or raises ApiError once any has failed.

        `consumer` is called as each update arrives, since waking a task for every token would cost
        as much as sending it.
        """
        self._consumer, early, self._early = consumer, self._early, []
        try:
            for index, update in early:
                self._on_update(index, update)
            await self._ended
        finally:
            self._consumer = None  # it refers to this reply, and a cycle would outlive the request

    def usage(self) -> Usage:
        by_prompt = [self.jobs[at : at + self._n] for at in range(0, len(self.jobs), self._n)]
        cached = sum(min(_report(job).cached_tokens for job in jobs) for jobs in by_prompt)
        prompt = sum(len(jobs[0].prompt) for jobs in by_prompt)
        return Usage(prompt, cached, sum(output.num_tokens for output in self._outputs))

    def stats(self) -> dict[str, Any]:
        """Once it has finished they are counted only once, for the client, the log and metrics."""
        stats = self._final_stats or self._count_stats()
        if self.is_finished:
            self._final_stats = stats
        return stats

    def summary(self) -> dict[str, Any]:
        """Returns what the log should say of it, however it has ended."""
        stats = {k: v for k, v in self.stats().items() if v or k.endswith("_ms")}
        head = {"outcome": self._outcome(), "choices": len(self.jobs), **self.usage()._asdict()}
        return head | stats | {"system_fingerprint": self.fingerprint}

    def trace(self, span: Span) -> None:
        """The workers' own spans show the later phases."""
        span.add_phase(*self._phases()[0])

    def _on_update(self, index: int, update: Update | ApiError) -> None:
        if self._consumer is None:
            self._early.append((index, update))
            self._has_heard.set()
            return
        output = self._outputs[index]
        if output.is_finished or self._ended.done():
            return
        if isinstance(update, ApiError):
            self.error = update
            self._ended.set_exception(update)
            return
        try:
            events = output.process(update)
            if output.is_finished:
                self._unfinished -= 1
                self._cluster.cancel([self.jobs[index]])  # only the gateway sees stop strings
            if events:
                self._consumer(index, events)
        except Exception as error:  # it is this request's alone, and so for its task to raise
            self.error = error if isinstance(error, ApiError) else None
            self._ended.set_exception(error)
        else:
            if not self._unfinished:
                self._ended.set_result(None)

    def _outcome(self) -> str:
        return "completed" if self.is_finished else "failed" if self.error else "cancelled"

    def _phases(self) -> list[tuple[str, float, float]]:
        """Returns the name, start and end of each. One that has not begun has no length."""
        now = time.monotonic()
        dispatched = min(job.dispatched_at or now for job in self.jobs)
        first_output = min(job.first_output_at or now for job in self.jobs)
        return [
            ("queue", self.jobs[0].arrived_at, dispatched),
            ("prefill", dispatched, first_output),
            ("decode", first_output, now),
        ]

    def _count_stats(self) -> dict[str, Any]:
        jobs, outputs = self.jobs, self._outputs
        by_workers = sum(each.preemptions for job in jobs for each in job.last_updates)
        return {
            **{f"{name}_ms": round(1000 * (end - start), 2) for name, start, end in self._phases()},
            "prefill_worker": next(filter(None, (job.prefill_worker for job in jobs)), None),
            "decode_worker": jobs[0].decode_worker,
            "transferred_tokens": sum(_report(job).transferred_tokens for job in jobs),
            "model_steps": max(sum(each.steps for each in job.last_updates) for job in jobs),
            "forced_tokens": sum(output.num_forced for output in outputs),
            "drafted_tokens": sum(job.drafted_tokens for job in jobs),
            "accepted_tokens": sum(output.num_accepted for output in outputs),
            "preemptions": by_workers + sum(job.preemptions for job in jobs),
            "resumes": max(job.resumes for job in jobs),
        }


def _report(job: Job) -> PromptReport:
    return job.report or PromptReport(0, 0, None)

"""A request in progress: its jobs, and the one way to consume their events."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

from kvrelay.protocol.messages import Origin, PromptReport, Update
from kvrelay_gateway.cluster.jobs import Cluster
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.formats.vocabulary import Vocabulary
from kvrelay_gateway.input.processor import ProcessedRequest
from kvrelay_gateway.output.events import Event
from kvrelay_gateway.output.processor import OutputProcessor
from kvrelay_gateway.scheduling.job import Job

logger = logging.getLogger(__name__)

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
        self._error: ApiError | None = None
        self._consumer: Consumer | None = None
        self._early: list[tuple[int, Update | ApiError]] = []  # came before there was a consumer
        self._has_heard = asyncio.Event()
        self._ended: asyncio.Future[None] = asyncio.Future()

    def __enter__(self) -> Self:
        for index, job in enumerate(self.jobs):
            job.listener = partial(self._on_update, index)
        self._cluster.submit(self.jobs)
        return self

    def __exit__(self, *_: object) -> None:
        self._cluster.cancel(self.jobs)
        self._record_end()

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    async def wait_until_accepted(self) -> None:
        """Waits for a worker's first answer, and raises it if it is an error."""
        await self._has_heard.wait()
        if isinstance(first := self._early[0][1], ApiError):
            self._error = first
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
        return Usage(self._prompt_tokens(), cached, self._completion_tokens())

    def stats(self) -> dict[str, Any]:
        jobs, arrived = self.jobs, self.jobs[0].arrived_at
        dispatched = min(job.dispatched_at or arrived for job in jobs)
        first_output = min(job.first_output_at for job in jobs)
        return {
            "queue_ms": _milliseconds(dispatched - arrived),
            "prefill_ms": _milliseconds(first_output - dispatched),
            "decode_ms": _milliseconds(time.monotonic() - first_output),
            "prefill_worker": next(filter(None, (job.prefill_worker for job in jobs)), None),
            "decode_worker": jobs[0].decode_worker,
            "transferred_tokens": sum(_report(job).transferred_tokens for job in jobs),
            "model_steps": max(sum(each.steps for each in job.last_updates) for job in jobs),
            **self._shortcuts(),
            "preemptions": sum(each.preemptions for job in jobs for each in job.last_updates),
            "resumes": max(job.resumes for job in jobs),
        }

    def _on_update(self, index: int, update: Update | ApiError) -> None:
        if self._consumer is None:
            self._early.append((index, update))
            self._has_heard.set()
            return
        output = self._outputs[index]
        if output.is_finished or self._ended.done():
            return
        if isinstance(update, ApiError):
            self._error = update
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
            self._ended.set_exception(error)
        else:
            if not self._unfinished:
                self._ended.set_result(None)

    def _record_end(self) -> None:
        outcome = "completed" if self.is_finished else "failed" if self._error else "cancelled"
        metrics, tokens = self._cluster.metrics, self._completion_tokens()
        metrics.requests.labels(outcome).inc()
        metrics.output_tokens.inc(tokens)
        for name, count in self._shortcuts().items():
            metrics.shortcuts[name].inc(count)
        logger.info(
            "%s: %s after %.2f s, with %d tokens in and %d out%s",
            self.id,
            outcome,
            time.monotonic() - self.jobs[0].arrived_at,
            self._prompt_tokens(),
            tokens,
            f", status {self._error.status}" if self._error else "",  # its text may quote a user's
        )

    def _prompt_tokens(self) -> int:
        return sum(len(job.prompt) for job in self.jobs[:: self._n])

    def _completion_tokens(self) -> int:
        return sum(output.num_tokens for output in self._outputs)

    def _shortcuts(self) -> dict[str, int]:
        return {
            "forced_tokens": sum(output.origins[Origin.FORCED] for output in self._outputs),
            "drafted_tokens": sum(job.drafted_tokens for job in self.jobs),
            "accepted_tokens": sum(output.origins[Origin.DRAFTED] for output in self._outputs),
        }


def _report(job: Job) -> PromptReport:
    assert job.report is not None, "a finished job has had its first update"
    return job.report


def _milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 2)

"""A request in progress: its choices, run as jobs, and merged into one stream of deltas."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, Self

from kvrelay.protocol.messages import Origin, PromptReport, Update
from kvrelay_gateway.choice import Choice, Delta
from kvrelay_gateway.cluster import Cluster, Ticket
from kvrelay_gateway.errors import ApiError

logger = logging.getLogger(__name__)

Send = Callable[[Delta, bool], None]


class Reply:
    """Entering submits the jobs. Leaving, in any way, cancels those that still run."""

    def __init__(self, cluster: Cluster, choices: list[Choice], choices_per_prompt: int) -> None:
        self._cluster, self._choices = cluster, choices
        self._by_prompt = [
            choices[start : start + choices_per_prompt]
            for start in range(0, len(choices), choices_per_prompt)
        ]
        self._tickets = [Ticket(choice.job, partial(self._hear, choice)) for choice in choices]
        self._news: asyncio.Queue[tuple[Choice, Update | ApiError]] = asyncio.Queue()
        self._first_news: asyncio.Future[Update | ApiError] = asyncio.Future()
        self._relay: tuple[Send, asyncio.Future[None]] | None = None  # which news goes to instead
        self._unfinished = len(choices)
        self._error: ApiError | None = None

    def __enter__(self) -> Self:
        self._cluster.submit(self._tickets)
        return self

    def __exit__(self, *_: object) -> None:
        self._cluster.cancel([choice.job for choice in self._choices])
        self._record_end()

    def _record_end(self) -> None:
        is_complete = all(choice.is_finished for choice in self._choices)
        outcome = "completed" if is_complete else "failed" if self._error else "cancelled"
        job, tokens = self._choices[0].job, sum(choice.num_tokens for choice in self._choices)
        self._cluster.metrics.requests.labels(outcome).inc()
        self._cluster.metrics.output_tokens.inc(tokens)
        for name, count in self._shortcuts().items():
            self._cluster.metrics.shortcuts[name].inc(count)
        logger.info(
            "%s: %s after %.2f s, with %d tokens in and %d out%s",
            job.request_id,
            outcome,
            time.monotonic() - job.arrived_at,
            sum(len(group[0].job.prompt) for group in self._by_prompt),
            tokens,
            f", status {self._error.status}" if self._error else "",  # its text may quote a user's
        )

    def _hear(self, choice: Choice, news: Update | ApiError) -> None:
        if not self._relay:
            self._news.put_nowait((choice, news))
            if not self._first_news.done():
                self._first_news.set_result(news)
            return
        send, ended = self._relay
        if ended.done():
            return
        try:
            if delta := self._take(choice, news):
                send(delta, not self._unfinished)
        except Exception as error:  # it is this request's alone, and so for its task to raise
            ended.set_exception(error)
        else:
            if not self._unfinished:
                ended.set_result(None)

    async def wait_until_taken(self) -> None:
        if isinstance(news := await self._first_news, ApiError):
            self._error = news
            raise news

    async def deltas(self) -> AsyncIterator[tuple[Delta, bool]]:
        """Yields each delta, and whether it is the reply's last."""
        while self._unfinished:
            if delta := self._take(*await self._news.get()):
                yield delta, not self._unfinished

    async def relay(self, send: Send) -> None:
        """Calls `send` with all that `deltas` would yield, as it comes and with no task woken."""
        ended: asyncio.Future[None] = asyncio.Future()
        self._relay = send, ended
        try:
            while not self._news.empty():
                self._hear(*self._news.get_nowait())
            await ended
        finally:
            self._relay = None  # `send` refers to this reply, and a cycle would outlive it

    def _take(self, choice: Choice, news: Update | ApiError) -> Delta | None:
        if choice.is_finished:
            return None
        if isinstance(news, ApiError):
            self._error = news
            raise news
        delta = choice.take(news)
        if delta.finish_reason:
            self._unfinished -= 1
            self._cluster.cancel([choice.job])  # only the gateway sees stop strings
        return delta

    def usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices share it."""
        prompt = sum(len(group[0].job.prompt) for group in self._by_prompt)
        cached = sum(
            min(_report(each).cached_tokens for each in group) for group in self._by_prompt
        )
        completion = sum(choice.num_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def stats(self) -> dict[str, Any]:
        tickets, choices = self._tickets, self._choices
        arrived = choices[0].job.arrived_at
        dispatched = min(ticket.dispatched_at or arrived for ticket in tickets)
        first_output = min(choice.first_output_at for choice in choices)
        prefill_workers = (ticket.prefill_worker for ticket in tickets)
        return {
            "queue_ms": _milliseconds(dispatched - arrived),
            "prefill_ms": _milliseconds(first_output - dispatched),
            "decode_ms": _milliseconds(time.monotonic() - first_output),
            "prefill_worker": next(filter(None, prefill_workers), None),
            "decode_worker": tickets[0].decode_worker,
            "transferred_tokens": sum(_report(choice).transferred_tokens for choice in choices),
            "model_steps": max(choice.steps for choice in choices),
            **self._shortcuts(),
            "preemptions": sum(choice.preemptions for choice in choices),
            "resumes": max(ticket.resumes for ticket in tickets),
        }

    def _shortcuts(self) -> dict[str, int]:
        return {
            "forced_tokens": sum(choice.origins[Origin.FORCED] for choice in self._choices),
            "drafted_tokens": sum(choice.num_drafted for choice in self._choices),
            "accepted_tokens": sum(choice.origins[Origin.DRAFTED] for choice in self._choices),
        }


def _report(choice: Choice) -> PromptReport:
    assert choice.report is not None, "a finished choice has had its first update"
    return choice.report


def _milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 2)

"""The gateway's metrics. Each gateway counts only its own requests."""

import time
from bisect import bisect_left
from collections import Counter as Tally
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from kvrelay.metrics import SECONDS_BUCKETS
from kvrelay.protocol.messages import HitSource, PromptReport, Role, WorkerState
from kvrelay_gateway.scheduling.backlog import queued_prompt_tokens
from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from kvrelay_gateway.scheduling.workers import pool_use

# Each of Prometheus' buckets is cut into this many, so that a quantile is right within 5%.
SPLITS = 8
FINE_EDGES = [
    edge / 2 ** (split / SPLITS) for edge in SECONDS_BUCKETS for split in reversed(range(SPLITS))
]


class Durations:
    """A histogram that is cheap enough to be told of every token."""

    def __init__(self, name: str, meaning: str) -> None:
        self.counts = [0] * (len(FINE_EDGES) + 1)
        self._name, self._meaning = name, meaning
        self._sum = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(FINE_EDGES, seconds)] += times
        self._sum += seconds * times

    def collect(self) -> Iterator[Metric]:
        totals = list(accumulate(self.counts))
        edges = map(floatToGoString, SECONDS_BUCKETS)
        buckets = [*zip(edges, totals[SPLITS - 1 :: SPLITS], strict=True), ("+Inf", totals[-1])]
        yield HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)


def quantile(counts: list[int], share: float) -> float:
    """Returns the middle of the quantile's bucket, among the counts of a `Durations`."""
    totals = list(accumulate(counts))
    bucket = min(bisect_left(totals, share * totals[-1]), len(FINE_EDGES) - 1)
    return float(FINE_EDGES[bucket] / 2 ** (0.5 / SPLITS))


class GatewayMetrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        # For the dashboard. `output_tokens` hears of a request's tokens only at its end.
        self.num_generated_tokens = self.num_prompt_tokens = self.num_hit_tokens = 0
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.first_token = self._seconds("time_to_first_token", "From arrival to the first token")
        self.token_gap = self._seconds("token_gap", "Between a choice's tokens")
        self.queue_time = self._seconds("queue", "From arrival to dispatch")
        self.requests = self._labelled("requests", "Accepted requests, by their end", "outcome")
        self.responses = self._labelled("http_requests", "All requests", "route", "status")
        self.output_tokens = self._counter("output_tokens", "Tokens generated")
        self.shortcuts = {
            name: self._counter(name, meaning)
            for name, meaning in {
                "forced_tokens": "Tokens that a grammar forced and jump-forward emitted",
                "drafted_tokens": "Tokens drafted; acceptance is accepted over drafted",
                "accepted_tokens": "Drafted tokens that were accepted",
            }.items()
        }
        self.resumes = self._counter("resumes", "Choices moved off a lost decode worker")
        self.preemptions = self._counter("preemptions", "Choices paused for another key's share")
        self._prompt_tokens = self._labelled(
            "prompt_tokens", "Each choice's prompt tokens, by where their KV came from", "source"
        )
        for source in (*get_args(HitSource), "computed"):
            self._prompt_tokens(source)

    def on_first_token(self, seconds: float, prompt_tokens: int, report: PromptReport) -> None:
        self.first_token.observe(seconds)
        for source, count in report.hit_tokens.items():
            self._prompt_tokens(source).inc(count)
        hit_tokens = sum(report.hit_tokens.values())
        self._prompt_tokens("computed").inc(prompt_tokens - hit_tokens)
        self.num_prompt_tokens += prompt_tokens
        self.num_hit_tokens += hit_tokens

    def collect(self) -> Iterator[Metric]:
        dispatcher = self._dispatcher
        yield GaugeMetricFamily(
            "kvrelay_waiting_requests", "Choices in the queue", dispatcher.num_waiting
        )
        backlog = queued_prompt_tokens(dispatcher, time.monotonic())
        yield GaugeMetricFamily(
            "kvrelay_queued_prompt_tokens",
            "Uncached prompt tokens that a prefill worker could take; scale prefill on it",
            backlog.prefill,
        )
        yield GaugeMetricFamily(
            "kvrelay_decode_queued_prompt_tokens",
            "Uncached prompt tokens that decode workers compute themselves; scale decode on it",
            backlog.decode,
        )
        yield GaugeMetricFamily(
            "kvrelay_decode_kv_use_ratio",
            "Pinned share of the ready decode workers' pools; scale decode on it",
            pool_use(dispatcher.ready("decode")),
        )
        workers = GaugeMetricFamily("kvrelay_workers", "Known workers", labels=["role", "state"])
        tally = Tally((each.info.role, each.status.state) for each in dispatcher.workers.values())
        for role in get_args(Role):
            for state in get_args(WorkerState):
                workers.add_metric([role, state], tally[role, state])
        yield workers
        yield GaugeMetricFamily(
            "kvrelay_index_pages",
            "Pages in the mirror of the prefix index",
            sum(len(each.cached) for each in dispatcher.workers.values()),
        )

    def _seconds(self, name: str, meaning: str) -> Durations:
        self.registry.register(durations := Durations(f"kvrelay_{name}_seconds", meaning))
        return durations

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"kvrelay_{name}", meaning, labels, registry=self.registry)

    def _labelled(self, name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
        """Returns the counter's `labels`, which would otherwise check their values each time."""
        return cache(self._counter(name, meaning, *labels).labels)

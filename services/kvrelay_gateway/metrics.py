"""The gateway's metrics. Each gateway counts only its own requests."""

import time
from collections import Counter as Tally
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from kvrelay.metrics import SECONDS_BUCKETS
from kvrelay.protocol.messages import HitSource, PromptReport, Role, WorkerState
from kvrelay_gateway.scheduling.dispatcher import Dispatcher


class GatewayMetrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.first_token = self._seconds("time_to_first_token", "From arrival to the first token")
        self.token_gap = self._seconds("token_gap", "Between a choice's tokens")
        self.queue_time = self._seconds("queue", "From arrival to dispatch")
        self.requests = self._counter("requests", "Accepted requests, by their end", "outcome")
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
        self._prompt_tokens = self._counter(
            "prompt_tokens", "Each choice's prompt tokens, by where their KV came from", "source"
        )
        for source in (*get_args(HitSource), "computed"):
            self._prompt_tokens.labels(source)

    def on_first_token(self, seconds: float, prompt_tokens: int, report: PromptReport) -> None:
        self.first_token.observe(seconds)
        for source, count in report.hit_tokens.items():
            self._prompt_tokens.labels(source).inc(count)
        self._prompt_tokens.labels("computed").inc(prompt_tokens - sum(report.hit_tokens.values()))

    def collect(self) -> Iterator[Metric]:
        dispatcher = self._dispatcher
        yield GaugeMetricFamily(
            "kvrelay_waiting_requests", "Choices in the queue", dispatcher.num_waiting
        )
        yield GaugeMetricFamily(
            "kvrelay_queued_prompt_tokens",
            "Uncached prompt tokens that wait to be computed; scale prefill on it",
            dispatcher.queued_prompt_tokens(time.monotonic()),
        )
        pools = [each.status.pages for each in dispatcher.ready("decode")]
        yield GaugeMetricFamily(
            "kvrelay_decode_kv_use_ratio",
            "Pinned share of the ready decode workers' pools; scale decode on it",
            sum(each.pinned for each in pools) / (sum(each.total for each in pools) or 1),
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

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"kvrelay_{name}_seconds", meaning, buckets=SECONDS_BUCKETS, registry=self.registry
        )

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"kvrelay_{name}", meaning, labels, registry=self.registry)

"""A worker's HTTP port: probes and metrics."""

import time
from collections.abc import Callable, Iterator, Mapping

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvrelay.metrics import SECONDS_BUCKETS, metrics_response
from kvrelay.protocol.messages import EndFetch, Fetch, Message, Pages, Route
from kvrelay.worker.step_loop import StepLoop


class WorkerMetrics:
    def __init__(
        self, steps: StepLoop, dropped: Mapping[str, int], why_not_ready: Callable[[], str | None]
    ) -> None:
        self._steps, self._dropped, self._why_not_ready = steps, dropped, why_not_ready
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        transferred = Counter(
            "kvrelay_transfer_bytes", "KV sent and received", ["direction"], registry=registry
        )
        self._bytes = {each: transferred.labels(each) for each in ("sent", "received")}
        self._outbox_bytes = Counter(
            "kvrelay_outbox_bytes", "KV received through shared memory", registry=registry
        )
        self._transfer_seconds = Histogram(
            "kvrelay_transfer_seconds",
            "From asking for pages to the end of the fetch; a hand-off includes computing them",
            ["kind"],
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        self._fetches: dict[int, tuple[Histogram, float]] = {}

    def application(self) -> web.Application:
        app = web.Application()
        routes = {"/health": self._health, "/ready": self._ready, "/metrics": self._metrics}
        app.add_routes(web.get(path, handler) for path, handler in routes.items())
        return app

    def on_sent(self, message: Message, frame: memoryview | None = None) -> None:
        match message:
            case Pages() if frame is not None:
                self.count_frame("sent", "frames", frame.nbytes)
            case Fetch():
                kind = self._transfer_seconds.labels("handoff" if message.compute else "fetch")
                self._fetches[message.id] = kind, time.monotonic()
            case EndFetch():
                kind, started = self._fetches.pop(message.id)
                kind.observe(time.monotonic() - started)

    def count_frame(self, direction: str, route: Route, nbytes: int) -> None:
        self._bytes[direction].inc(nbytes)
        if (direction, route) == ("received", "outbox"):
            self._outbox_bytes.inc(nbytes)

    def collect(self) -> Iterator[Metric]:
        status = self._steps.status
        pages = GaugeMetricFamily("kvrelay_pool_pages", "The KV pool's pages", labels=["state"])
        for state in ("free", "cached", "pinned"):
            pages.add_metric([state], getattr(status.pages, state))
        yield pages
        in_use = status.pages.pinned / (status.pages.total or 1)
        yield GaugeMetricFamily("kvrelay_pool_use_ratio", "Pinned share of the pool", in_use)
        spilled = self._steps.spilled_pages
        yield GaugeMetricFamily("kvrelay_host_cache_pages", "Pages in host memory", spilled)
        yield GaugeMetricFamily("kvrelay_running_sequences", "Sequences in hand", status.running)
        tiles = self._steps.image_tiles
        yield CounterMetricFamily(
            "kvrelay_image_tiles", "Tiles that the vision tower has run", tiles
        )
        dropped = CounterMetricFamily(
            "kvrelay_dropped", "Junk and strangers at the ZeroMQ port", labels=["kind"]
        )
        for kind in ("connection", "message"):
            dropped.add_metric([kind], self._dropped.get(kind, 0))
        yield dropped

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _ready(self, request: web.Request) -> web.Response:
        reason = self._why_not_ready()
        return web.json_response({"status": reason or "ready"}, status=503 if reason else 200)

    async def _metrics(self, request: web.Request) -> web.Response:
        return metrics_response(self._registry)

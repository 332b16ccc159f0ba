"""The gateway's real queue and router, and real radix caches, on workers that only keep time.

Costs are those of Llama-8B in bfloat16, each worker on its own H100. A worker has one link, on
which all that it sends waits its turn. Streams advance in strides of several steps.
"""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from kvrelay.kvcache.offload import OffloadingCache
from kvrelay.kvcache.radix import Lease
from kvrelay.protocol.messages import Announce, Capacity, Role, Status
from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.scheduling.routing import Route
from kvrelay_gateway.scheduling.workers import WorkerView

POOL_TOKENS = 463_296
TOKEN_BYTES = 128 * 2**10
LINK_BYTES_PER_SECOND = 2.9e9  # one ZeroMQ socket
STEP_SECONDS = 5.2e-3  # the matrix products of one row
STEP_SECONDS_PER_ROW = 0.6e-3 / 128
STEP_SECONDS_PER_CONTEXT_TOKEN = TOKEN_BYTES / 2.9e12
PREFILL_SECONDS_PER_TOKEN = 84e-3 / 4096
PREFILL_SECONDS_PER_PAIR = 32 * 261e-6 / (4096**2 / 2)  # of a query and a key
STRIDE_STEPS = 16


def prefill_seconds(start: int, end: int) -> float:
    pairs = (end**2 - start**2) / 2
    return (end - start) * PREFILL_SECONDS_PER_TOKEN + pairs * PREFILL_SECONDS_PER_PAIR


class _NoStore:
    """There is no KV, and copies to and from host memory are taken to cost nothing."""

    def save(self, pages: Sequence[int], slots: Sequence[int]) -> None: ...

    def load(self, slots: Sequence[int], pages: Sequence[int]) -> None: ...


@dataclass(eq=False)
class Request:
    job: Job
    route: Route | None = None
    lease: Lease | None = None  # on its decode worker
    hit_pages: int = 0
    first_token_at: float = 0.0
    finished_at: float = 0.0


@dataclass(eq=False)
class Worker:
    view: WorkerView
    cache: OffloadingCache
    waiting: deque[Request] = field(default_factory=deque)
    fetching: list[Request] = field(default_factory=list)
    streams: list[Request] = field(default_factory=list)
    is_stepping: bool = False
    link_free_at: float = 0.0
    work: float = 0.0  # prefill: seconds computing; decode: context tokens read


class SimulatedCluster:
    def __init__(
        self,
        dispatcher: Dispatcher,
        counts: dict[Role, int],
        page_size: int,
        link_bytes_per_second: float = LINK_BYTES_PER_SECOND,
        host_cache_gb: float = 0,
        pool_tokens: int = POOL_TOKENS,
    ) -> None:
        self.now = 0.0
        self.gateway_seconds = 0.0
        self.workers: dict[WorkerView, Worker] = {}
        self._dispatcher, self._page_size = dispatcher, page_size
        self._page_seconds = page_size * TOKEN_BYTES / link_bytes_per_second
        self._requests: dict[Job, Request] = {}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        host_pages = int(host_cache_gb * 2**30 / TOKEN_BYTES / page_size)
        capacity = Capacity(pool_tokens // page_size, 256, 2048, 128, host_pages)
        for role, count in counts.items():
            for name in (f"{role}-{index}" for index in range(count)):
                view = WorkerView(
                    Announce(name, role, "", 0, name), Status("ready", capacity=capacity)
                )
                dispatcher.workers[name] = view
                self.workers[view] = Worker(
                    view, OffloadingCache(capacity.pages, host_pages, _NoStore())
                )

    def run(self, jobs: list[Job]) -> list[Request]:
        """Each job arrives at its `arrived_at`."""
        for job in jobs:
            self._requests[job] = Request(job)
            self._at(job.arrived_at, partial(self._arrive, job))
        while self._events:
            self.now, _, event = heapq.heappop(self._events)
            event()
        return list(self._requests.values())

    def _at(self, when: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._order), event))

    @contextmanager
    def _in_gateway(self) -> Iterator[Dispatcher]:
        started = time.perf_counter()
        yield self._dispatcher
        self.gateway_seconds += time.perf_counter() - started

    def _arrive(self, job: Job) -> None:
        with self._in_gateway() as gateway:
            gateway.submit(job)
        self._dispatch()

    def _dispatch(self) -> None:
        with self._in_gateway() as gateway:
            routes = list(gateway.dispatch(self.now))
        for job, route in routes:
            self._requests[job].route = route
            self.workers[route.decode].waiting.append(self._requests[job])
            self._admit(self.workers[route.decode])

    def _report(self, worker: Worker) -> None:
        if changes := worker.cache.take_changes():
            with self._in_gateway() as gateway:
                gateway.on_cache_changes(worker.view, changes)

    def _send(self, sender: Worker, pages: int, not_before: float) -> float:
        """Returns when the pages have arrived."""
        if pages <= 0:
            return not_before
        sender.link_free_at = max(sender.link_free_at, not_before) + pages * self._page_seconds
        return sender.link_free_at

    def _fetch(self, holder: Worker, names: list[bytes], have: int) -> tuple[int, float]:
        """Returns how many of the names the fetcher then has, and from when."""
        lease = holder.cache.acquire(names)  # as a real fetch does, this renews the pages' age
        held = lease.num_published + len(holder.cache.slots(names[lease.num_published :]))
        holder.cache.release(lease)
        return max(have, held), self._send(holder, held - have, self.now)

    def _admit(self, decode: Worker) -> None:
        while decode.waiting:
            request = decode.waiting[0]
            job, route = request.job, request.route
            names = job.names[: job.num_reusable]
            have = decode.cache.match(names)
            if have < len(names) and any(
                each.job.names[have : have + 1] == [names[have]] for each in decode.fetching
            ):
                return  # its next page is on the way
            lease = decode.cache.acquire(names)
            if (
                missing := -(-job.max_length // self._page_size) - have
            ) > decode.cache.num_available:
                decode.cache.release(lease)
                return
            decode.cache.grow(lease, missing)
            have += decode.cache.restore(lease, names)
            self._report(decode)
            decode.fetching.append(decode.waiting.popleft())
            request.lease, request.hit_pages, ready_at = lease, have, self.now
            assert route is not None
            if route.holding and not route.is_handed_off:
                holder = self.workers[route.holding.worker]
                request.hit_pages, ready_at = self._fetch(
                    holder, names[: route.holding.pages], have
                )
            remainder = job.tokens_after(request.hit_pages)
            if route.prefill and remainder > route.decode.capacity.local_prefill_tokens:
                self._at(ready_at, partial(self._hand_off, self.workers[route.prefill], request))
            else:
                seconds = prefill_seconds(job.length - remainder, job.length)
                self._at(ready_at + seconds, partial(self._start_stream, request))

    def _hand_off(self, prefill: Worker, request: Request) -> None:
        prefill.waiting.append(request)
        self._start_prefill(prefill)

    def _start_prefill(self, prefill: Worker) -> None:
        if prefill.is_stepping or not prefill.waiting:
            return
        request = prefill.waiting.popleft()
        job, route, at_decode = request.job, request.route, request.hit_pages
        assert route is not None
        names = job.names[: job.num_reusable]
        lease = prefill.cache.acquire(names)
        prefill.cache.grow(lease, len(names) - lease.num_published)
        prefill.cache.restore(lease, names)
        self._report(prefill)
        have, fetched_at = self._fetch(
            self.workers[route.decode], names[:at_decode], lease.num_published
        )
        if route.holding and route.is_handed_off:
            have, when = self._fetch(
                self.workers[route.holding.worker], names[: route.holding.pages], have
            )
            fetched_at = max(fetched_at, when)
        request.hit_pages = have

        # Other prompts run while this one's pages are fetched, and its own leave as they are made.
        seconds = prefill_seconds(have * self._page_size, len(names) * self._page_size)
        prefill.is_stepping, prefill.work = True, prefill.work + seconds
        self._at(self.now + seconds, partial(self._end_prefill, prefill, lease, names))
        sent_at = self._send(prefill, len(names) - at_decode, self.now)
        self._at(max(sent_at, fetched_at + seconds), partial(self._start_stream, request))

    def _end_prefill(self, prefill: Worker, lease: Lease, names: list[bytes]) -> None:
        prefill.cache.publish(lease, names)
        prefill.cache.release(lease)
        self._report(prefill)
        prefill.is_stepping = False
        self._start_prefill(prefill)

    def _start_stream(self, request: Request) -> None:
        assert request.route is not None and request.lease is not None
        decode = self.workers[request.route.decode]
        decode.cache.publish(request.lease, request.job.names)
        self._report(decode)
        decode.fetching.remove(request)
        decode.streams.append(request)
        request.first_token_at = self.now + STEP_SECONDS
        with self._in_gateway() as gateway:
            gateway.on_prompt_done(request.job)
        self._admit(decode)
        self._dispatch()
        self._start_stride(decode)

    def _start_stride(self, decode: Worker) -> None:
        if decode.is_stepping or not decode.streams:
            return
        context = sum(each.job.length for each in decode.streams)
        step = STEP_SECONDS + len(decode.streams) * STEP_SECONDS_PER_ROW
        step += context * STEP_SECONDS_PER_CONTEXT_TOKEN
        decode.is_stepping, decode.work = True, decode.work + context
        self._at(
            self.now + STRIDE_STEPS * step, partial(self._end_stride, decode, decode.streams[:])
        )

    def _end_stride(self, decode: Worker, streams: list[Request]) -> None:
        for request in streams:
            job = request.job
            with self._in_gateway() as gateway:
                gateway.on_output(job, [0] * min(STRIDE_STEPS, job.max_length - job.length))
                if job.length == job.max_length:
                    gateway.remove(job)
            if job.length == job.max_length:
                assert request.lease is not None
                decode.cache.release(request.lease)
                decode.streams.remove(request)
                request.finished_at = self.now
        if any(each.finished_at for each in streams):
            self._admit(decode)
            self._dispatch()
        decode.is_stepping = False
        self._start_stride(decode)

"""The last minutes, a second at a time, so that a page that has just been opened has its charts."""

import asyncio
import time
from collections import deque
from operator import sub
from typing import NamedTuple

from msgspec import Struct

from kvrelay_gateway.cluster.jobs import Cluster
from kvrelay_gateway.cluster.metrics import quantile
from kvrelay_gateway.dashboard.pressure import Signals, read_signals

SAMPLE_SECONDS = 1.0
MAX_SAMPLES = 300
PERCENTILE_SAMPLES = 10  # one second has too few requests to have a tail


class Sample(Struct, kw_only=True, omit_defaults=True):
    """A sample says what happened since the last one. A duration is absent if there was none."""

    seconds: float
    waiting: int = 0
    prefill_pressure: float = 0.0
    decode_pressure: float = 0.0
    output_tokens: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0
    # The median and the 95th percentile, over the last PERCENTILE_SAMPLES.
    first_token_ms: tuple[float, ...] = ()
    token_gap_ms: tuple[float, ...] = ()


class _Totals(NamedTuple):
    at: float
    output_tokens: int
    prompt_tokens: int
    hit_tokens: int
    first_tokens: list[int]
    token_gaps: list[int]


class History:
    def __init__(self, cluster: Cluster) -> None:
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self.signals = Signals()
        self._cluster = cluster
        self._earlier = deque([self._totals()], maxlen=PERCENTILE_SAMPLES)

    async def record(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            self._take_sample()

    def _take_sample(self) -> None:
        first, last, now = self._earlier[0], self._earlier[-1], self._totals()
        dispatcher = self._cluster.dispatcher
        self._earlier.append(now)
        self.signals = read_signals(dispatcher, now.at)
        sample = Sample(
            seconds=round(now.at - last.at, 3),
            waiting=dispatcher.num_waiting,
            prefill_pressure=round(self.signals.prefill_pressure, 3),
            decode_pressure=round(self.signals.decode_pressure, 3),
            output_tokens=now.output_tokens - last.output_tokens,
            prompt_tokens=now.prompt_tokens - last.prompt_tokens,
            hit_tokens=now.hit_tokens - last.hit_tokens,
            first_token_ms=_percentiles(first.first_tokens, last.first_tokens, now.first_tokens),
            token_gap_ms=_percentiles(first.token_gaps, last.token_gaps, now.token_gaps),
        )
        self.samples.append(sample)

    def _totals(self) -> _Totals:
        metrics = self._cluster.metrics
        return _Totals(
            time.monotonic(),
            metrics.num_generated_tokens,
            metrics.num_prompt_tokens,
            metrics.num_hit_tokens,
            metrics.first_token.counts.copy(),
            metrics.token_gap.counts.copy(),
        )


def _percentiles(first: list[int], last: list[int], now: list[int]) -> tuple[float, ...]:
    if now == last:
        return ()
    since = list(map(sub, now, first))
    return tuple(round(1000 * quantile(since, share), 1) for share in (0.5, 0.95))

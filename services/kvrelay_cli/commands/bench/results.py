"""What a run measured, and the JSON file that holds it."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy
from msgspec import Meta, Struct

from kvrelay.errors import StartupError
from kvrelay_cli.commands.bench.load import Load, Record
from kvrelay_cli.commands.bench.options import Limits, RequestOptions, Shape
from kvrelay_cli.terminal import one_line

Figure = Annotated[float, Meta(ge=0, le=10**15)]


class Spread(Struct):
    mean: Figure
    p50: Figure
    p90: Figure
    p99: Figure
    max: Figure


class Goodput(Struct):
    share: Figure  # of all requests, the failed ones included
    requests_per_second: Figure
    output_tokens_per_second: Figure


class Result(Struct, kw_only=True):
    """Tokens, rates and times are those of the requests that completed."""

    workload: str
    shape: Shape
    is_interrupted: bool
    seconds: float
    completed: int
    failed: int
    errors: dict[str, int]
    ended_early: int  # replies shorter than was asked
    input_tokens: int
    output_tokens: int
    tokens_are_counted: bool  # or else the server gave neither usage nor ids, and these are chunks
    requests_per_second: Figure
    input_tokens_per_second: Figure
    output_tokens_per_second: Figure
    ttft_ms: Spread | None
    tpot_ms: Spread | None
    gap_ms: Spread | None
    latency_ms: Spread | None
    cold_ttft_ms: Spread | None
    hit_rate: Figure | None
    best_hit_rate: float
    goodput: Goodput | None
    client_cpu_share: float
    client_lag_ms: Spread | None


class Run(Struct, kw_only=True):
    label: str | None
    kvrelay_version: str
    started: str
    url: str
    model: str
    options: RequestOptions
    limits: Limits
    results: list[Result] = []


def summarize(load: Load, limits: Limits, *, is_interrupted: bool = False) -> Result:
    done = [each for each in load.records if not each.error]
    errors = Counter(str(each.error) for each in load.records + load.cold_records if each.error)
    inputs = sum(each.usage.prompt_tokens if each.usage else each.planned_input for each in done)
    outputs = sum(each.output_tokens for each in done)
    cached = [each.usage.cached_tokens for each in done if each.usage]
    is_hit_rate_known = inputs and any(each is not None for each in cached)
    goodput = None
    if limits != Limits():
        good = [each for each in done if _keeps(each, limits)]
        goodput = Goodput(
            share=len(good) / (len(load.records) or 1),
            requests_per_second=len(good) / load.seconds,
            output_tokens_per_second=sum(each.output_tokens for each in good) / load.seconds,
        )
    return Result(
        workload=load.plan.name,
        shape=load.plan.shape,
        is_interrupted=is_interrupted,
        seconds=load.seconds,
        completed=len(done),
        failed=errors.total(),
        errors=dict(errors.most_common()),
        ended_early=sum(each.output_tokens < each.planned_output for each in done),
        input_tokens=inputs,
        output_tokens=outputs,
        tokens_are_counted=all(each.usage or each.has_ids for each in done),
        requests_per_second=len(done) / load.seconds,
        input_tokens_per_second=inputs / load.seconds,
        output_tokens_per_second=outputs / load.seconds,
        ttft_ms=_spread([_ttft(each) for each in done]),
        tpot_ms=_spread([tpot for each in done if (tpot := _tpot(each)) is not None]),
        gap_ms=_spread([gap for each in done for gap in _gaps(each)]),
        latency_ms=_spread([_latency(each) for each in done]),
        cold_ttft_ms=_spread([_ttft(each) for each in load.cold_records if not each.error]),
        hit_rate=sum(filter(None, cached)) / inputs if is_hit_rate_known else None,
        best_hit_rate=load.plan.best_hit_rate(),
        goodput=goodput,
        client_cpu_share=load.cpu_seconds / load.seconds,
        client_lag_ms=_spread([1000 * lag for lag in load.lags]),
    )


def _ttft(record: Record) -> float:
    return 1000 * (record.chunks_at[0] - record.sent_at)


def _tpot(record: Record) -> float | None:
    """Over the tokens after the first chunk, however many chunks they came in."""
    later = record.output_tokens - record.first_chunk_tokens
    if later < 1 or len(record.chunks_at) < 2:
        return None
    return 1000 * (record.finished_at - record.chunks_at[0]) / later


def _gaps(record: Record) -> list[float]:
    gaps: list[float] = (1000 * numpy.diff(record.chunks_at)).tolist()
    return gaps


def _latency(record: Record) -> float:
    return 1000 * (record.finished_at - record.sent_at)


def _keeps(record: Record, limits: Limits) -> bool:
    measured = (
        (_ttft(record), limits.max_ttft_ms),
        (_tpot(record) or 0, limits.max_tpot_ms),
        (max(_gaps(record), default=0), limits.max_gap_ms),
        (_latency(record), limits.max_latency_ms),
    )
    return all(limit is None or value <= limit for value, limit in measured)


def _spread(values: Sequence[float]) -> Spread | None:
    if not values:
        return None
    figures = numpy.mean(values), *numpy.percentile(values, [50, 90, 99, 100])
    return Spread(*(round(float(each), 3) for each in figures))


def write_run(run: Run, path: Path) -> None:
    try:
        path.expanduser().write_bytes(msgspec.json.format(msgspec.json.encode(run)) + b"\n")
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from error


def read_run(path: Path) -> Run:
    try:
        return msgspec.convert(json.loads(path.expanduser().read_bytes()), Run, strict=False)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise StartupError(
            f"{path} is not a file from `kvrelay bench --json`: {one_line(str(error))}"
        ) from error

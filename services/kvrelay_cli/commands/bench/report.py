"""A result, as text for the terminal."""

import msgspec
from msgspec.structs import astuple

from kvrelay_cli.commands.bench.results import Result, Spread

SHOWN_ERRORS = 3
HARMLESS_LAG_MS = 5
HIT_RATE_SLACK = 0.1  # a chat template is shared too, and the plan knows nothing of it


def describe(result: Result) -> str:
    settings = ", ".join(
        f"{name.replace('_', '-')} {value}"
        for name, value in msgspec.to_builtins(result.shape).items()
    )
    rows = _totals(result) | _times(result)
    lines = [f"{name:22}{row}" for name, row in rows.items()]
    lines += [f"! {caution}" for caution in _cautions(result)]
    return "\n  ".join([f"{result.workload}: {settings}", *lines])


def _totals(result: Result) -> dict[str, str]:
    rows = {
        "requests": f"{result.completed:,} completed and {result.failed:,} failed "
        f"in {result.seconds:.1f} s",
        "throughput": f"{result.output_tokens_per_second:,.1f} output tok/s, "
        f"{result.input_tokens_per_second:,.1f} input tok/s, "
        f"{result.requests_per_second:,.2f} requests/s",
    }
    if good := result.goodput:
        rows["goodput"] = (
            f"{good.output_tokens_per_second:,.1f} output tok/s, "
            f"{good.requests_per_second:,.2f} requests/s; {good.share:.1%} kept the limits"
        )
    hits = "not reported by the server" if result.hit_rate is None else f"{result.hit_rate:.1%}"
    return rows | {"cache hit rate": f"{hits}; the prompts allow {result.best_hit_rate:.1%}"}


def _times(result: Result) -> dict[str, str]:
    spreads = {
        "first token": result.ttft_ms,
        "each later token": result.tpot_ms,
        "gap between chunks": result.gap_ms,
        "whole request": result.latency_ms,
        "cold first token": result.cold_ttft_ms,
    }
    rows = {
        name: "".join(f"{figure:>11,.2f}" for figure in astuple(spread))
        for name, spread in spreads.items()
        if spread
    }
    return rows and {"ms": "".join(f"{name:>11}" for name in Spread.__struct_fields__)} | rows


def _cautions(result: Result) -> list[str]:
    errors = list(result.errors.items())
    cautions = [f"{count:,} failed: {error}" for error, count in errors[:SHOWN_ERRORS]]
    if others := sum(count for _, count in errors[SHOWN_ERRORS:]):
        cautions.append(f"{others:,} failed in other ways, which --json lists")
    if result.is_interrupted:
        cautions.append("interrupted: the requests in flight are left out, so the rates are low")
    if result.ended_early:
        cautions.append(f"{result.ended_early:,} replies were shorter than asked for")
    if not result.tokens_are_counted:
        cautions.append("the server sent no usage, so each chunk was counted as one token")
    if (result.hit_rate or 0) > result.best_hit_rate + HIT_RATE_SLACK:
        cautions.append("the server had seen these prompts; for a cold cache, change --seed")
    if (lag := result.client_lag_ms) and lag.mean > HARMLESS_LAG_MS:
        cautions.append(
            f"this client ran {lag.mean:.0f} ms late on average, on {result.client_cpu_share:.0%} "
            "of a core; give it a free one"
        )
    return cautions

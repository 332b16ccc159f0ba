"""Replays a Mooncake-format trace on simulated clusters, and prints a Markdown table.

python -m benchmarks.replay_trace conversation_trace.jsonl --workers 8 64 512
"""

import argparse
import gc
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.simulated_cluster import (
    LINK_BYTES_PER_SECOND,
    Request,
    SimulatedCluster,
)
from kvrelay.errors import StartupError
from kvrelay.kvcache.hashing import page_hashes, token_array
from kvrelay.options import GPU_PAGE_SIZE, GatewayOptions
from kvrelay.protocol.messages import Role, Sampling
from kvrelay_cli.commands.bench.trace import BLOCK_TOKENS, Line, read_trace
from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.scheduling.routing import MAX_BACKLOG_STEPS, Route, choose_route, has_room
from kvrelay_gateway.scheduling.workers import WorkerView

OVERTAKE_SECONDS = GatewayOptions().max_overtake_seconds


class RoundRobin(Dispatcher):
    """The baseline: in order of arrival, to each worker in turn, with no fetch from a holder."""

    def __init__(self) -> None:
        super().__init__("fcfs", OVERTAKE_SECONDS)

    def route(
        self, job: Job, decodes: list[WorkerView], prefills: list[WorkerView]
    ) -> Route | None:
        def turn(workers: list[WorkerView]) -> list[WorkerView]:
            return [min(workers, key=lambda each: each.last_chosen)] if workers else []

        decode = turn([each for each in decodes if has_room(each, job)])
        limit = MAX_BACKLOG_STEPS * prefills[0].capacity.step_tokens
        prefill = turn([each for each in prefills if each.backlog_tokens < limit])
        return choose_route(job, decode, prefill, fetch_cost=1) if prefill else None


def make_jobs(lines: Sequence[Line], page_size: int) -> list[Job]:
    jobs, known = [], dict[bytes, bytes]()
    for line in lines:
        prompt = token_array([])
        for block in line.hash_ids:
            prompt += token_array([block]) * BLOCK_TOKENS
        del prompt[line.input_length :]
        names = [known.setdefault(name, name) for name in page_hashes(b"", prompt, page_size)]
        sampling = Sampling(max_tokens=max(1, line.output_length))
        jobs.append(
            Job(prompt=prompt, root=b"", names=names, page_size=page_size, sampling=sampling)
        )
    return jobs


def best_hit_rate(jobs: Sequence[Job]) -> float:
    """With one unlimited cache."""
    seen, hits = set[bytes](), 0
    for job in jobs:
        hits += job.pages_in(seen) * job.page_size
        seen.update(job.names)
    return hits / sum(len(job.prompt) for job in jobs)


def hit_rate(requests: Sequence[Request]) -> float:
    hits = sum(each.hit_pages * each.job.page_size for each in requests)
    return hits / sum(len(each.job.prompt) for each in requests)


def replay(
    cluster: SimulatedCluster, lines: Sequence[Line], jobs: list[Job], speed: float
) -> list[Request]:
    for line, job in zip(lines, jobs, strict=True):
        job.arrived_at, job.output = line.timestamp / 1000 / speed, []
    return cluster.run(jobs)


def describe(cluster: SimulatedCluster, requests: Sequence[Request], best: float) -> list[str]:
    def imbalance(role: Role) -> float:
        work = [each.work for each in cluster.workers.values() if each.view.info.role == role]
        return max(work) / statistics.mean(work)

    waits = [each.first_token_at - each.job.arrived_at for each in requests]
    percentiles = statistics.quantiles(waits, n=100)
    gaps = ((each.finished_at - each.first_token_at) / len(each.job.output) for each in requests)
    return [
        f"{hit_rate(requests):.1%} ({hit_rate(requests) / best:.0%})",
        f"{imbalance('prefill'):.2f}, {imbalance('decode'):.2f}",
        f"{percentiles[49]:.2f}, {percentiles[98]:.1f}",
        f"{1000 * statistics.median(gaps):.1f}",
        f"{1000 * cluster.gateway_seconds / len(requests):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--prefill-share", type=float, nargs="+", default=[0.625])
    parser.add_argument(
        "--speed", type=float, default=1.5, help="of the replay, for each 8 workers"
    )
    parser.add_argument(
        "--routing",
        nargs="+",
        choices=["kvrelay", "round-robin"],
        default=["kvrelay", "round-robin"],
    )
    parser.add_argument("--page-size", type=int, default=GPU_PAGE_SIZE)
    parser.add_argument("--host-cache-gb", type=float, default=0)
    parser.add_argument(
        "--link-gb", type=float, default=LINK_BYTES_PER_SECOND / 1e9, help="a second"
    )
    args = parser.parse_args()

    try:
        lines = read_trace(args.trace)
    except StartupError as error:
        parser.error(str(error))
    jobs = make_jobs(lines, args.page_size)
    gc.freeze()  # the trace is not the gateway's garbage
    best = best_hit_rate(jobs)
    distinct = len({name for job in jobs for name in job.names}) * args.page_size
    print(f"{len(jobs):,} requests; {distinct:,} distinct tokens; best hit rate {best:.1%}\n")
    print(
        "| Prefill + decode | Routing | Hit rate (of the best) | Busiest / mean: prefill, decode "
        "| First token, s: median, p99 | Token gap, ms | Gateway, ms a request |\n"
        + "|---" * 7
        + "|"
    )
    for workers, share, routing in itertools.product(
        args.workers, args.prefill_share, args.routing
    ):
        prefill = round(workers * share)
        counts: dict[Role, int] = {"prefill": prefill, "decode": workers - prefill}
        dispatcher = Dispatcher("lpm", OVERTAKE_SECONDS) if routing == "kvrelay" else RoundRobin()
        cluster = SimulatedCluster(
            dispatcher, counts, args.page_size, args.link_gb * 1e9, args.host_cache_gb
        )
        requests = replay(cluster, lines, jobs, args.speed * workers / 8)
        cells = [f"{prefill} + {workers - prefill}", routing, *describe(cluster, requests, best)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Where a job should run, if anywhere has room for it now.

A job leaves the gateway only when it can start soon. Released early, it would wait in a worker's
first-come queue, and the gateway's order would mean nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.radix.names import count_held
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.scheduling.workers import WorkerView

# Steps' worth of prompt tokens that a worker may owe: enough that it never runs dry.
MAX_BACKLOG_STEPS = 4
# What sharing a decode worker with one more stream costs, in tokens of prompt.
TOKENS_PER_STREAM = 32


class Route(NamedTuple):
    decode: WorkerView
    decode_tokens: int  # of the prompt, that each is expected to compute
    # Named even if no hand-off is expected, since the decode worker may have lost pages by then.
    prefill: WorkerView | None = None
    prefill_tokens: int = 0
    is_handed_off: bool = False


def choose_route(
    job: Job, decodes: Sequence[WorkerView], prefills: Sequence[WorkerView]
) -> Route | None:
    def missing_tokens(worker: WorkerView) -> int:
        return job.length - job.pages_in(worker) * job.page_size

    def cost(worker: WorkerView) -> int:
        streams = len(worker.jobs) if worker.info.role == "decode" else 0
        return missing_tokens(worker) + worker.backlog_tokens + streams * TOKENS_PER_STREAM

    decode = min((each for each in decodes if _has_room(each, job)), key=cost, default=None)
    if decode is None:
        return None
    large_enough = (each for each in prefills if each.capacity.pages >= job.num_reusable)
    prefill = min(large_enough, key=cost, default=None)

    missing = missing_tokens(decode)
    tail = job.length - job.num_reusable * job.page_size
    if prefill and missing > max(tail, decode.capacity.local_prefill_tokens):
        to_compute = min(missing, missing_tokens(prefill)) - tail
        if to_compute and _is_behind(prefill):
            return None
        route = Route(decode, tail, prefill, to_compute, is_handed_off=True)
    else:
        route = Route(decode, missing, prefill)
    return None if _is_behind(decode) and route.decode_tokens > job.page_size else route


def _is_behind(worker: WorkerView) -> bool:
    return worker.backlog_tokens >= MAX_BACKLOG_STEPS * worker.capacity.step_tokens


def _has_room(worker: WorkerView, job: Job) -> bool:
    if len(worker.jobs) >= worker.capacity.sequences:
        return False
    in_use = len(worker.booked) + sum(each.private_pages for each in worker.jobs)
    needed = len(job.names) - count_held(job.names, worker.booked) + job.private_pages
    return in_use + needed <= worker.capacity.pages

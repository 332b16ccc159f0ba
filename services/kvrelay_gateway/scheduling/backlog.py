"""The prompt tokens that wait to be computed, by the role that is short if there are many."""

import itertools
from typing import NamedTuple

from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from kvrelay_gateway.scheduling.job import Job, JobState
from kvrelay_gateway.scheduling.routing import has_room
from kvrelay_gateway.scheduling.workers import WorkerView


class Backlog(NamedTuple):
    """Decode workers compute short remainders themselves, so more prefill would not help those."""

    prefill: int = 0
    decode: int = 0


def queued_prompt_tokens(dispatcher: Dispatcher, now: float, sample: int | None = None) -> Backlog:
    """Counts them on the workers, and in the queue while decode has room for what comes next.

    With `sample`, a longer queue is estimated from that many of each tenant's oldest jobs.
    """
    prefill = decode = 0
    for job, route in dispatcher.routes.items():
        if job.state is JobState.PREFILLING:
            own = _by_role(job, route.decode_tokens, route.decode)
            prefill += route.prefill_tokens + own.prefill
            decode += own.decode

    decodes = dispatcher.ready("decode")
    for first in dispatcher.next_jobs(now):
        if worker := next((each for each in decodes if has_room(each, first)), None):
            tenant = dispatcher.tenants[first.tenant]
            jobs = list(itertools.islice(itertools.chain(tenant.interrupted, tenant.queue), sample))
            prompts = {id(each.names): each for each in jobs}.values()  # one of n
            parts = [
                _by_role(x, x.tokens_after(x.pages_in(dispatcher.held)), worker) for x in prompts
            ]
            prefill += sum(each.prefill for each in parts) * tenant.num_waiting // len(jobs)
            decode += sum(each.decode for each in parts) * tenant.num_waiting // len(jobs)
    return Backlog(prefill, decode)


def _by_role(job: Job, tokens: int, decode: WorkerView) -> Backlog:
    is_local = tokens <= max(decode.capacity.local_prefill_tokens, job.page_size)
    return Backlog(decode=tokens) if is_local else Backlog(prefill=tokens)

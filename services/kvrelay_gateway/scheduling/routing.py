"""Where a job should run, if anywhere has room for it now.

A job leaves the gateway only when it can start soon. Released early, it would wait in a worker's
first-come queue, and the gateway's order would mean nothing.

Every cost is in prompt tokens computed. A worker's cost is its load, plus what it would have to
fetch and compute. So a prefix stays where it is cached until the load there outweighs a fetch, and
then spreads.
"""

from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from kvrelay.kvcache.hashing import count_held, reusable_pages
from kvrelay.options import GatewayOptions
from kvrelay.protocol.messages import Generate, Holder
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.scheduling.workers import WorkerView

# Steps' worth of prompt tokens that a worker may owe one tenant: enough that it never runs dry.
MAX_BACKLOG_STEPS = 4
# What sharing a decode worker with one more stream costs, and with each token of its context.
TOKENS_PER_STREAM = 32
CONTEXT_COST = 0.125
# Waiting behind a token delays one job; computing it a second time delays all that follow.
BACKLOG_COST = 0.5
# Of evicting a token. It only has to steer cold prompts to pools that are not full yet.
EVICTION_COST = 0.05
# Of bringing an adapter onto a device, where it may also have to wait for a slot.
ADAPTER_COST = 256
FETCH_COST = GatewayOptions().fetch_cost


class Holding(NamedTuple):
    worker: WorkerView
    pages: int


class Route(NamedTuple):
    decode: WorkerView
    decode_tokens: int  # of the prompt, that each is expected to compute
    # Named even if no hand-off is expected, since the decode worker may have lost pages by then.
    prefill: WorkerView | None = None
    prefill_tokens: int = 0
    is_handed_off: bool = False
    holding: Holding | None = None  # to be fetched: by prefill in a hand-off, and else by decode
    spare_prefill: WorkerView | None = None

    def message(self, job: Job, *, is_preencoded: bool = False) -> Generate:
        """It must then be sent, since its images count as known to the decode worker."""
        holder = (
            Holder(self.holding.worker.info.endpoint, self.holding.pages) if self.holding else None
        )
        prefill = self.prefill.info.endpoint if self.prefill else None
        return replace(
            job.message(prefill, self.decode.sent_pixels, is_preencoded=is_preencoded),
            holder=None if self.is_handed_off else holder,
            prefill_holder=holder if self.is_handed_off else None,
            spare_prefill=self.spare_prefill.info.endpoint if self.spare_prefill else None,
        )


def choose_route(
    job: Job,
    decodes: Sequence[WorkerView],
    prefills: Sequence[WorkerView],
    fetch_cost: float = FETCH_COST,
) -> Route | None:
    if not (candidates := _by_load(job, [each for each in decodes if has_room(each, job)])):
        return None
    holding = _best_holding(job, [*prefills, *decodes]) if fetch_cost < 1 else None
    # A job that may be what kills workers is kept away from the prefill workers.
    able = [] if job.is_suspect else _able_to_prefill(job, prefills)
    fetchable = job.num_reusable if able else holding.pages if holding else 0
    decode = _cheapest(job, candidates, fetchable, fetch_cost)

    held = job.pages_in(decode)
    if able:
        route = _route_with_prefill(job, decode, _by_load(job, able), holding, fetch_cost)
    else:
        holding = _if_worth_fetching(job, holding, decode, held)
        route = Route(decode, job.tokens_after(holding.pages if holding else held), holding=holding)
    if route and route.decode_tokens > job.page_size and _all_behind(job, candidates):
        return None
    return route


def is_held_back(job: Job, decodes: Sequence[WorkerView], prefills: Sequence[WorkerView]) -> bool:
    """Says whether its tenant's own prompts might keep it waiting, even if room were made."""
    able = _able_to_prefill(job, prefills)
    is_prefill_behind = bool(able) and all(_is_behind(job, each) for each in able)
    return is_prefill_behind or any(_is_behind(job, each) for each in decodes)


def could_take(worker: WorkerView, job: Job) -> bool:
    """Says whether a decode worker could run the job, given room."""
    fits = job.max_length <= worker.max_length(job.page_size)
    return fits and not (job.is_suspect and worker.suspect)


def has_room(worker: WorkerView, job: Job) -> bool:
    if not could_take(worker, job):
        return False
    if not worker.jobs:
        return True
    capacity, others = worker.capacity, worker.status.others
    if len(worker.jobs) >= worker.allowance(capacity.sequences, others.sequences):
        return False
    free = (
        worker.allowance(capacity.pages, others.pages) - len(worker.booked) - worker.private_pages
    )
    needed = len(job.names) + job.private_pages
    return needed <= free or needed - count_held(job.names, worker.booked) <= free


_Ranked = list[tuple[float, WorkerView]]


def _route_with_prefill(
    job: Job, decode: WorkerView, prefills: _Ranked, holding: Holding | None, fetch_cost: float
) -> Route | None:
    held = job.pages_in(decode)
    prefill = _cheapest(job, prefills, max(held, holding.pages if holding else 0), fetch_cost)
    spare = next((each for _, each in prefills if each is not prefill), None)
    tail = job.tokens_after(job.num_reusable)
    local = max(tail, decode.capacity.local_prefill_tokens)
    if job.tokens_after(held) <= local:
        return Route(decode, job.tokens_after(held), prefill, spare_prefill=spare)

    at_prefill = max(held, job.pages_in(prefill))  # it fetches from the decode worker too
    if holding and holding.pages > at_prefill and job.tokens_after(holding.pages) <= local:
        return Route(decode, job.tokens_after(holding.pages), prefill, 0, False, holding, spare)

    holding = _if_worth_fetching(job, holding, prefill, at_prefill)
    to_compute = job.tokens_after(holding.pages if holding else at_prefill) - tail
    if to_compute and _all_behind(job, prefills):
        return None
    return Route(decode, tail, prefill, to_compute, True, holding, spare)


def _by_load(job: Job, workers: Sequence[WorkerView]) -> _Ranked:
    """Least loaded first. Equals take turns, so that every pool gets used."""
    pages, page_size = len(job.names), job.page_size

    def load(worker: WorkerView) -> float:
        others, capacity = worker.status.others, worker.capacity
        free_pages = capacity.pages + capacity.host_pages - len(worker.cached)
        cost = BACKLOG_COST * (worker.backlog_tokens + others.backlog_tokens)
        if pages > free_pages:
            cost += EVICTION_COST * page_size * (pages - free_pages)
        if job.adapter and not worker.has_adapter(job.adapter):
            cost += ADAPTER_COST
        if worker.info.role == "decode":
            cost += TOKENS_PER_STREAM * (len(worker.jobs) + others.sequences)
            cost += CONTEXT_COST * page_size * (worker.stream_pages + others.stream_pages)
        return cost

    in_turn = sorted(workers, key=attrgetter("last_chosen"))
    return sorted(zip(map(load, in_turn), in_turn, strict=True), key=itemgetter(0))


def _cheapest(job: Job, ranked: _Ranked, fetchable_pages: int, fetch_cost: float) -> WorkerView:
    def cost(entry: tuple[float, WorkerView]) -> float:
        load, worker = entry
        missing = job.tokens_after(job.pages_in(worker))
        if missing <= worker.capacity.local_prefill_tokens:
            return load + missing
        to_compute = min(missing, job.tokens_after(fetchable_pages))
        return load + to_compute + fetch_cost * (missing - to_compute)

    # A worker can win only by holding more than all with less load, and one lookup tells that.
    rivals, most, reusable = [], -1, job.num_reusable
    for entry in ranked:
        if most < 0 or job.names[most] in entry[1]:
            rivals.append(entry)
            if (most := job.pages_in(entry[1])) == reusable:
                break
    return min(rivals, key=cost)[1]


def _best_holding(job: Job, workers: Sequence[WorkerView]) -> Holding | None:
    """The longest prefix that is really cached. Pages that are only booked cannot be fetched."""
    most, reusable = 0, job.num_reusable
    for worker in workers:
        if most < reusable and job.names[most] in worker.cached:
            most = job.pages_in(worker.cached)
    if not most:
        return None
    holders = [each for each in workers if job.names[most - 1] in each.cached]
    return Holding(min(holders, key=lambda each: len(each.jobs)), most)


def _if_worth_fetching(
    job: Job, holding: Holding | None, fetcher: WorkerView, held: int
) -> Holding | None:
    gain = (holding.pages - held) * job.page_size if holding else 0
    return holding if gain > fetcher.capacity.local_prefill_tokens else None


def _able_to_prefill(job: Job, prefills: Sequence[WorkerView]) -> list[WorkerView]:
    tokens = reusable_pages(job.length, job.page_size) * job.page_size
    return [each for each in prefills if tokens <= each.max_length(job.page_size)]


def _all_behind(job: Job, ranked: _Ranked) -> bool:
    return all(_is_behind(job, worker) for _, worker in ranked)


def _is_behind(job: Job, worker: WorkerView) -> bool:
    """Other tenants' prompts do not count, since a worker divides each step among the tenants."""
    limit = MAX_BACKLOG_STEPS * worker.capacity.step_tokens
    allowed = worker.allowance(limit, worker.status.others.backlog_tokens)
    return worker.backlog_by_tenant[job.tenant] >= allowed

"""Lengthens a planned step with tokens that are forced or drafted.

Proposals take only what the plan left over of the step's budget and of the pool, and live only for
that step. So they never wait, split or preempt.
"""

from dataclasses import dataclass, field

from kvrelay.engine.scheduler import Chunk, Scheduler
from kvrelay_decode.generation import Generation
from kvrelay_decode.rows import Row
from kvrelay_decode.speculation.speculator import Speculator


@dataclass
class Plan:
    chunks: list[Chunk[Generation]]
    rows: list[Row] = field(default_factory=list)  # to sample
    hidden_rows: list[int] = field(default_factory=list)  # where each is among the step's tokens
    drafted: dict[Generation, int] = field(default_factory=dict)
    is_urgent: bool = False  # the next step cannot be planned without this one's tokens


def propose(
    chunks: list[Chunk[Generation]],
    scheduler: Scheduler[Generation],
    speculator: Speculator | None,
    max_tokens: int,
    max_rows: int,
) -> Plan:
    plan = Plan([])
    sampled = [each for each, _, end in chunks if end == len(each.tokens) and each.is_growing]
    proposals = {each: each.forced for each in sampled if each.forced}
    plan.is_urgent = any(each.is_guided for each in sampled)
    spare = min(max_tokens - sum(end - start for _, start, end in chunks), max_rows - len(sampled))

    drafts: dict[Generation, list[int]] = {}
    if speculator and spare > 0:
        wanted = {}
        for each in sampled:
            if each not in proposals and (count := speculator.wanted(each, len(sampled))):
                plan.is_urgent = True
                if each.num_committed == len(each.tokens) and (count := min(count, _room(each))):
                    wanted[each] = count
        drafts = speculator.drafter.draft(wanted) if wanted else {}

    added = {}
    for generation, tokens in (proposals | drafts).items():
        added[generation] = scheduler.extend(generation, tokens[: min(spare, _room(generation))])
        spare -= added[generation]
    plan.drafted = {each: added[each] for each in drafts if added[each]}

    is_sampled, end_row = set(sampled), 0
    for generation, start, planned_end in chunks:
        end = planned_end + added.get(generation, 0)
        plan.chunks.append(Chunk(generation, start, end))
        end_row += end - start
        if generation in is_sampled:
            for length in range(planned_end, end + 1):
                plan.rows.append(Row(generation, length))
                plan.hidden_rows.append(end_row - 1 - (end - length))
    return plan


def _room(generation: Generation) -> int:
    """The token after the last proposal must fit too."""
    return generation.max_length - len(generation.tokens) - 1

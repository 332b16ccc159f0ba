"""Decides how many tokens are worth drafting for whom."""

from dataclasses import dataclass
from typing import Protocol

from kvrelay_decode.generation import Generation

# What one more row adds to a small step, as a share of it. The GPU's is from the cost of cuBLAS's
# products; it also has to pay for losing overlap scheduling.
ROW_COST = {"cpu": 0.06, "cuda": 0.02}
MAX_BATCH = {"cpu": 8, "cuda": 32}
MIN_MODEL_COST = 0.1  # however small a model that drafts, a step of it has overheads
MEMORY = 0.8  # the weight of earlier drafts in an estimate of acceptance
FIRST_PAUSE, LONGEST_PAUSE = 8, 128  # steps


class Drafter(Protocol):
    cost: float  # of drafting one token, as a share of a step

    def may_draft(self, generation: Generation) -> bool: ...

    def draft(self, wanted: dict[Generation, int]) -> dict[Generation, list[int]]:
        """Returns at most that many tokens for each, to follow its committed ones."""

    def forget(self, generation: Generation) -> None: ...


@dataclass
class _Record:
    """It tracks how often a generation's drafts are accepted, from a high first estimate."""

    accepted: float = 1.5
    checked: float = 2.0
    pause: int = FIRST_PAUSE
    idle_steps: int = 0


class Speculator:
    def __init__(self, drafter: Drafter, most_tokens: int, device_type: str) -> None:
        self.drafter = drafter
        self._most_tokens = most_tokens
        self._row_cost, self._max_batch = ROW_COST[device_type], MAX_BATCH[device_type]
        self._records: dict[Generation, _Record] = {}

    def wanted(self, generation: Generation, batch: int) -> int:
        """The length of draft with the most tokens expected for its cost. Call it once a step."""
        if batch > self._max_batch:
            return 0
        record = self._records.setdefault(generation, _Record())
        # A row delays the whole batch, and helps only its own generation.
        cost = self._row_cost * batch / (1 + self._row_cost * (batch - 1)) + self.drafter.cost
        chance = record.accepted / record.checked
        length, expected = 0, 1.0
        while (
            length < self._most_tokens
            and chance ** (length + 1) * (1 + length * cost) > cost * expected
        ):
            length += 1
            expected += chance**length
        record.idle_steps += 1
        if not length and cost < 1 and record.idle_steps > record.pause:
            length = 1  # to find out whether the text has become predictable
        return length if length and self.drafter.may_draft(generation) else 0

    def record(self, generation: Generation, drafted: int, accepted: int) -> None:
        record = self._records[generation]
        record.accepted = MEMORY * record.accepted + accepted
        record.checked = MEMORY * record.checked + min(drafted, accepted + 1)
        if record.idle_steps > record.pause:
            record.pause = FIRST_PAUSE if accepted else min(2 * record.pause, LONGEST_PAUSE)
        record.idle_steps = 0

    def forget(self, generation: Generation) -> None:
        self._records.pop(generation, None)
        self.drafter.forget(generation)

"""One rank's part of a model, under tensor parallelism.

A rank has some of the attention heads and some of each MLP's width, so a block's output is the sum
of every rank's. Rank 0 alone has the embedding and the output head, since it alone samples.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING

from kvrelay.config.model import ModelInfo
from kvrelay.errors import StartupError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1
    all_reduce: Callable[[Tensor], Tensor] = lambda x: x  # sums over the ranks, in place

    def part(self, length: int, unit: int = 1) -> slice:
        """Returns this rank's share of `length`, in whole units. Rank 0's is never the smaller."""
        units = -(-length // unit)
        start, stop = (-(-units * rank // self.size) * unit for rank in (self.rank, self.rank + 1))
        return slice(start, min(stop, length))

    def kv_heads(self, config: ModelInfo) -> slice:
        """With more ranks than KV heads, those that share a head each keep a copy of it."""
        if self.size <= config.num_kv_heads:
            return self.part(config.num_kv_heads)
        if self.size % config.num_kv_heads or config.num_heads % self.size:
            raise StartupError(
                f"--tensor-parallel-size {self.size} cannot divide {config.num_heads} heads over "
                f"{config.num_kv_heads} KV heads; any size up to {config.num_kv_heads} can"
            )
        head = self.rank * config.num_kv_heads // self.size
        return slice(head, head + 1)

    def holds_a_copy(self, config: ModelInfo) -> bool:
        """Says whether the rank before has the same KV heads, as all do of a latent."""
        before = Shard(max(0, self.rank - 1), self.size)
        return self.rank > 0 and before.kv_heads(config) == self.kv_heads(config)

    def heads(self, config: ModelInfo) -> slice:
        if self.size <= config.num_kv_heads:
            return self.part(config.num_heads, config.group_size)
        return self.part(config.num_heads)


WHOLE = Shard()


def width(part: slice) -> int:
    return int(part.stop - part.start)


@dataclass(frozen=True)
class Projection:
    """A projection is some rows and columns of the weight that a plain checkpoint calls `name`."""

    name: str
    shape: tuple[int, ...]  # outputs and inputs, after experts if the tensor stacks them
    rows: slice
    columns: slice
    expert: int | None = None  # in that stack

    @classmethod
    def whole(cls, name: str, outputs: int, inputs: int) -> Projection:
        return cls(name, (outputs, inputs), slice(0, outputs), slice(0, inputs))

    @classmethod
    def column_parallel(cls, prefix: str, outputs: int, inputs: int, part: slice) -> Projection:
        """A rank computes `part` of the outputs."""
        return cls(f"{prefix}.weight", (outputs, inputs), part, slice(0, inputs))

    @classmethod
    def row_parallel(cls, prefix: str, outputs: int, inputs: int, part: slice) -> Projection:
        """A rank reads `part` of the inputs."""
        return cls(f"{prefix}.weight", (outputs, inputs), slice(0, outputs), part)

    @classmethod
    def fused(cls, name: str, parts: list[Projection]) -> list[Projection]:
        """Returns the same projections, as they lie one after another in the tensor `name`."""
        *starts, outputs = accumulate((each.shape[0] for each in parts), initial=0)
        return [
            cls(name, (outputs, x.shape[1]), slice(at + x.rows.start, at + x.rows.stop), x.columns)
            for at, x in zip(starts, parts, strict=True)
        ]

    def deinterleaved(self, widths: list[int]) -> list[list[Projection]]:
        """Its rows are runs of these widths, again and again. Returns the runs of each width."""
        *starts, period = accumulate(widths, initial=0)
        firsts = range(self.rows.start, self.rows.stop, period)
        return [
            [replace(self, rows=slice(first + at, first + at + each)) for first in firsts]
            for at, each in zip(starts, widths, strict=True)
        ]


def covering(part: slice, size: int) -> slice:
    """Returns the runs of `size` that `part` touches."""
    return slice(part.start // size, -(-part.stop // size))

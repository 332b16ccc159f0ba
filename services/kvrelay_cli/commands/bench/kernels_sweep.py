"""Tries each way to build the attention kernel, at several page sizes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import geometric_mean

from msgspec import Struct
from torch import Tensor
from tqdm import tqdm
from triton.runtime.errors import OutOfResources

from kvrelay.errors import StartupError
from kvrelay_cli.commands.bench.kernels_cases import Setup, attention_inputs
from kvrelay_cli.commands.bench.kernels_timing import microseconds
from kvrelay_kernels.triton_ops.attention import paged_attention
from kvrelay_kernels.triton_ops.tile_table import Tuning, table_key, tunings_for

PAGE_SIZES = 16, 64, 128
CANDIDATES = {
    "short": [Tuning(*each) for each in product((32, 64, 128), (2, 4), (2, 3, 4))],
    "long": [Tuning(*each) for each in product((32, 64, 128), (4, 8), (2, 3, 4))],
}


class Trial(Struct, frozen=True):
    page_size: int
    kind: str
    tuning: Tuning
    microseconds: dict[str, float]  # for each step that has tiles of this kind

    @property
    def mean(self) -> float:
        return geometric_mean(self.microseconds.values())


def sweep(setup: Setup, page_sizes: Iterable[int]) -> Iterator[Trial]:
    """A step with both kinds of tile counts as long, and keeps the table's short ones."""
    shipped = tunings_for(setup.dtype.itemsize, setup.head_dim)
    for page_size in page_sizes:
        by_kind: dict[str, dict[str, partial[Tensor]]] = {}
        for step in setup.steps:
            queries, kv, batch = attention_inputs(replace(setup, page_size=page_size), step)
            calls = by_kind.setdefault("long" if len(batch.long_tiles) else "short", {})
            calls[str(step)] = partial(paged_attention, queries, kv, batch, None)
        for kind, calls in by_kind.items():
            candidates = dict.fromkeys([getattr(shipped, kind), *CANDIDATES[kind]])
            for tuning in tqdm(candidates, f"pages of {page_size}, {kind} tiles", disable=None):
                tunings = shipped._replace(**{kind: tuning})
                try:
                    times = {
                        name: microseconds(partial(call, tunings), setup.device)
                        for name, call in calls.items()
                    }
                except OutOfResources:
                    continue
                yield Trial(page_size, kind, tuning, times)


def describe_best(setup: Setup, trials: list[Trial]) -> str:
    if not trials:
        raise StartupError(f"no tiles for heads of {setup.head_dim} fit this GPU's shared memory")
    key = table_key(setup.dtype.itemsize, setup.head_dim)
    lines = ["For TABLE in kvrelay_kernels/triton_ops/tile_table.py; times are geometric means."]
    for page_size in dict.fromkeys(trial.page_size for trial in trials):
        best = tunings_for(setup.dtype.itemsize, setup.head_dim)._asdict()
        lines.append(f"pages of {page_size}:")
        for kind in best:
            tried = [each for each in trials if (each.page_size, each.kind) == (page_size, kind)]
            if tried:
                winner = min(tried, key=lambda each: each.mean)
                now = "".join(
                    f", now {each.mean:.1f}" for each in tried if each.tuning == best[kind]
                )
                lines.append(f"    # {kind} tiles: {winner.mean:.1f} µs{now}")
                best[kind] = winner.tuning
        row = ", ".join(f"Tuning{tuple(tuning)}" for tuning in best.values())
        lines.append(f"    {key}: Tunings({row}),")
    return "\n".join(lines)

"""Chooses how many ways to split the keys of each block of queries, by counting waves.

A GPU runs a fixed number of programs at a time, so 136 equal programs on 132 SMs take as long as
264. Split four ways, they take five waves of a quarter of the length: 1.25 in place of 2.
Lengths are in units of SPLIT_ALIGNMENT keys, and times in what a program spends on one unit.
"""

from collections.abc import Mapping

import numpy as np

# Splits begin a multiple of this after a page's start. No kernel may take more keys at a time.
SPLIT_ALIGNMENT = 128
MOST_SPLITS = 64

# These are estimates of what it costs to start and end a program, and to launch the merge.
PROGRAM_COST = 1
MERGE_COST = 2
NEAR_TIE = 1.03


def in_units(keys: int) -> int:
    return -(-keys // SPLIT_ALIGNMENT)


def choose_splits(
    tiles: Mapping[tuple[int, int], int],
    *,
    tiles_in_wave: float,
    spare_tiles: int,
    min_length: int,
    is_merged: bool,
) -> dict[int, int]:
    """Returns, for each length of block, the splits that are predicted to end the launch soonest.

    `tiles` counts the unsplit tiles by their block's length and by how much of that they attend to.
    Splits are at least `min_length` long, and add at most `spare_tiles` tiles. `is_merged` says
    that the step launches the merge in any case.
    """
    lengths, seen, copies = np.array([(*key, count) for key, count in tiles.items()]).T
    most = np.maximum(np.minimum(lengths // min_length, MOST_SPLITS), 1)

    # Candidate `n` cuts the longest block `n` ways, and the others into pieces as long or less.
    ways = np.arange(1, most.max() + 1)[:, None]
    splits = np.minimum(-(-lengths * ways // lengths.max()), most)  # [candidates, len(tiles)]
    splits = splits[(splits - 1) @ copies <= spare_tiles]
    if len(splits) == 1:
        return {}

    # Each tile becomes some full pieces and perhaps a shorter one.
    share = -(-lengths // splits)
    full, rest = np.divmod(seen, share)
    costs = np.hstack([share, rest]) + PROGRAM_COST  # [candidates, 2 * len(tiles)]
    counts = np.hstack([full * copies, (rest > 0) * copies])
    candidates, longest_first = np.arange(len(splits))[:, None], (-costs).argsort(axis=1)
    costs, counts = costs[candidates, longest_first], counts[candidates, longest_first]

    # The launch takes at least its mean load. And if the pieces of some cost or more make `n`
    # waves, then one SM runs `n` of them in turn.
    mean_load = (costs * counts).sum(axis=1) / tiles_in_wave
    waves = np.ceil(counts.cumsum(axis=1) / tiles_in_wave)
    times = np.maximum(mean_load, (waves * costs).max(axis=1))
    times[1:] += 0 if is_merged else MERGE_COST
    best = times.argmin()
    if best > 0:  # Of the candidates that nearly tie, the finest suffers least from a slow SM.
        best = np.flatnonzero(times <= NEAR_TIE * times[best])[-1]
    return dict(zip(lengths.tolist(), splits[best].tolist(), strict=True))

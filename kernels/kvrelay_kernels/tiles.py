"""Divides a step's attention into tiles, each of which a GPU program does for one KV head.

A tile is some rows, which are (token, head of a KV group) pairs, and a range of keys. A token's
keys may be divided between tiles, whose partial results are then merged. That serves two ends:

- Sequences attend to a prefix that they share in the same tiles, so it is read once for all.
- Keys are split where a few tiles would leave most of the GPU idle, or finish long after the rest.
"""

import sys
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay_kernels.prefixes import Run, shared_runs

Ints = NDArray[np.signedinteger[Any]]
Queries = tuple[int, int, int, int]  # the fields of a tile's record, but for first_row
_Block = tuple[Queries, int, int]  # with the first of their keys, and the end of them

# A tile's record holds query_start, query_len, kv_len, page_start and first_row; a record of zeros
# is padding. A shared tile's query_start is negative: its token `at` is `members[~at]`.
TILE_FIELDS = 5
# Its range holds its first key, the end of its keys, and which of its tokens' partial results it
# gives, or WHOLE if it gives their only one.
RANGE_FIELDS = 3
WHOLE = -1

SHORT_TILE_ROWS = 16
LONG_TILE_ROWS = 128

# Splits begin a multiple of this after a page's start. No kernel may take more keys at a time.
SPLIT_ALIGNMENT = 128
MOST_SPLITS = 64

# A merge costs a launch and a round trip of the rows. Less than this would not repay it.
MIN_SHARED_KEYS = 256
MIN_SAVED_KEYS = 2048
# The shared runs that a token is in, on average. It bounds the memory for partial results.
MAX_NESTING = 4


class TileKind(NamedTuple):
    rows: int
    programs_to_fill_gpu: int  # about 4 or 2 for each of an H100's 132 multiprocessors
    min_split_keys: int

    def tiles_to_fill_gpu(self, kv_heads: int) -> int:
        return max(1, self.programs_to_fill_gpu // kv_heads)


SHORT = TileKind(SHORT_TILE_ROWS, 512, 256)
LONG = TileKind(LONG_TILE_ROWS, 256, 512)


class TilePlan(NamedTuple):
    short_tiles: Ints
    long_tiles: Ints
    short_ranges: Ints
    long_ranges: Ints
    members: Ints  # the tokens of each shared run
    partial_starts: Ints  # where each token's partial results begin, and then their number


def tile_plans(
    sequences: list[Queries],
    cached_pages: Mapping[int, bytes],
    page_size: int,
    group: int,
    kv_heads: int,
) -> Iterator[TilePlan]:
    """The best plan, and then plans that need less room, down to one that divides no keys.

    `cached_pages` has, by a sequence's index, the full pages before its first query.
    """
    rows = [query_len * group for _, query_len, _, _ in sequences]
    tiles = [-(-count // LONG_TILE_ROWS) for count in rows]
    # Long tiles that are nearly full already read a key for as many rows as a tile can.
    candidates = {
        index: pages
        for index, pages in cached_pages.items()
        if 4 * rows[index] <= 3 * tiles[index] * LONG_TILE_ROWS
    }

    def is_worthwhile(run: Run) -> bool:
        together = -(-sum([rows[each] for each in run.members]) // LONG_TILE_ROWS)
        saved_reads = sum([tiles[each] for each in run.members]) - together
        return saved_reads * (run.end - run.begin) * page_size >= MIN_SAVED_KEYS

    min_pages = -(-MIN_SHARED_KEYS // page_size)
    while runs := shared_runs(candidates, min_pages, is_worthwhile):
        if sum([rows[each] for run in runs for each in run.members]) <= MAX_NESTING * sum(rows):
            yield _plan(sequences, runs, page_size, group, kv_heads)
        min_pages *= 2  # fewer and longer runs
    yield _plan(sequences, [], page_size, group, kv_heads)
    yield _plan(sequences, [], page_size, group, kv_heads=None)


def _plan(
    sequences: list[Queries], runs: list[Run], page_size: int, group: int, kv_heads: int | None
) -> TilePlan:
    """With no `kv_heads` to fill a GPU by, it splits nothing."""
    members: list[int] = []
    shared_keys = [0] * len(sequences)
    blocks: list[_Block] = []
    for run in runs:
        begin, end, first_member = run.begin * page_size, run.end * page_size, len(members)
        for index in run.members:
            query_start, query_len, _, page_start = sequences[index]
            members += range(query_start, query_start + query_len)
            shared_keys[index] = end
        # As if the tokens came just after the run, from where they see all of it.
        tokens = len(members) - first_member
        blocks.append(((-len(members), tokens, end + tokens, page_start), begin, end))
    blocks += [(each, begin, each[2]) for each, begin in zip(sequences, shared_keys, strict=True)]

    short, long = _Tiles(SHORT, group), _Tiles(LONG, group)
    kinds = [short if queries[1] * group <= SHORT_TILE_ROWS else long for queries, _, _ in blocks]
    if kv_heads:
        for tiles in (short, long):
            tiles.balance(
                [each for each, kind in zip(blocks, kinds, strict=True) if kind is tiles], kv_heads
            )

    partials = [0] * len(sequences)
    for run, block, tiles in zip(runs, blocks, kinds, strict=False):
        so_far = partials[run.members[0]]
        so_far += tiles.add(block, so_far)
        for index in run.members:
            partials[index] = so_far
    for index, at in enumerate(range(len(runs), len(blocks))):
        partials[index] += kinds[at].add(blocks[at], partials[index])

    counts = np.array([0, *partials]).repeat([1] + [each[1] for each in sequences])
    (short_tiles, short_ranges), (long_tiles, long_ranges) = short.finish(), long.finish()
    return TilePlan(
        short_tiles, long_tiles, short_ranges, long_ranges, np.array(members), counts.cumsum()
    )


class _Tiles:
    """A step's tiles of one kind."""

    def __init__(self, kind: TileKind, group: int) -> None:
        self._kind, self._rows, self._group = kind, kind.rows, group
        self._fair_keys = sys.maxsize
        self._fields: list[int] = []

    def balance(self, blocks: list[_Block], kv_heads: int) -> None:
        """From now on, splits keys that are a multiple of a tile's fair share of `blocks`."""
        rows, group = self._rows, self._group
        work = sum(
            [-(-queries[1] * group // rows) * (end - begin) for queries, begin, end in blocks]
        )
        fair_keys = -(-work // self._kind.tiles_to_fill_gpu(kv_heads))
        self._fair_keys = max(fair_keys, self._kind.min_split_keys)

    def add(self, block: _Block, first_partial: int) -> int:
        """Returns how many partial results the block gives each of its tokens."""
        queries, begin, end = block
        query_start, query_len, kv_len, _ = queries
        splits, num_rows = (end - begin) // self._fair_keys, query_len * self._group
        is_whole = splits < 2 and begin == 0 and query_start >= 0
        if splits < 2 and num_rows <= self._rows:  # a plain decode, and worth a short cut
            self._fields += *queries, 0, begin, end, WHOLE if is_whole else first_partial
            return 0 if is_whole else 1

        splits = min(max(splits, 1), MOST_SPLITS)
        share = -(-(end - begin) // (splits * SPLIT_ALIGNMENT)) * SPLIT_ALIGNMENT
        starts = range(begin, end, share)
        for first_row in range(0, num_rows, self._rows):
            seen = min(end, kv_len - query_len + (first_row + self._rows - 1) // self._group + 1)
            for partial, start in enumerate(starts, WHOLE if is_whole else first_partial):
                stop = max(start, min(seen, start + share))
                self._fields += *queries, first_row, start, stop, partial
        return 0 if is_whole else len(starts)

    def finish(self) -> tuple[Ints, Ints]:
        """Records and ranges, with the most work first, so that the programs end together."""
        fields = np.frombuffer(array("i", self._fields), np.int32)
        tiles = fields.reshape(-1, TILE_FIELDS + RANGE_FIELDS)
        if len(tiles) > 1:
            tiles = tiles[
                (tiles[:, TILE_FIELDS] - tiles[:, TILE_FIELDS + 1]).argsort(kind="stable")
            ]
        return tiles[:, :TILE_FIELDS], tiles[:, TILE_FIELDS:]

"""Divides a step's attention into tiles, each of which a GPU program does for one KV head.

A tile is some rows, which are (token, head of a KV group) pairs, and a range of keys. A token's
keys may be divided between tiles, whose partial results are then merged. That serves two ends:

- Sequences attend to a prefix that they share in the same tiles, so it is read once for all.
- Keys are split where a few tiles would leave most of the GPU idle, or finish long after the rest.

For example, with 4 query heads to a KV head, a prompt of 40 tokens has 160 rows, so it takes two
long tiles. A decode has 4 rows and takes one short tile. If that decode is alone with 1,024 keys,
it takes four tiles of 256 keys instead, and the merge joins their four partial results.
"""

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay_kernels.prefixes import Run, shared_runs
from kvrelay_kernels.splits import SPLIT_ALIGNMENT, choose_splits, in_units

Ints = NDArray[np.signedinteger[Any]]


class Queries(NamedTuple):
    """These are a sequence's tokens in a step, and the first four fields of a tile's record."""

    query_start: int  # among the step's tokens
    query_len: int
    kv_len: int  # the keys that the last of them sees
    page_start: int  # among the step's page ids


# A tile's record holds query_start, query_len, kv_len, page_start and first_row; a record of zeros
# is padding. A shared tile's query_start is negative: its token `at` is `members[~at]`.
TILE_FIELDS = 5
# Its range holds its first key, the end of its keys, and which of its tokens' partial results it
# gives, or WHOLE if it gives their only one.
RANGE_FIELDS = 3
WHOLE = -1

SHORT_TILE_ROWS = 16
LONG_TILE_ROWS = 128

# An H100 has this many multiprocessors (SMs). A plan assumes so unless it is told otherwise.
USUAL_SMS = 132

# A merge costs a launch and a round trip of the rows. Less than this would not repay it.
MIN_SHARED_KEYS = 256
MIN_SAVED_KEYS = 2048
# A token is in at most this many shared runs on average, which bounds the partial results.
MAX_NESTING = 4


class TileKind(NamedTuple):
    """Tiles come in two sizes, and each size has its own launch."""

    rows: int
    programs_to_fill_gpu: int  # Splitting may add this many programs on a GPU of USUAL_SMS.
    min_split_keys: int
    programs_per_sm: int = 1  # An SM runs this many at a time.

    def tiles_to_fill_gpu(self, kv_heads: int, sms: int = USUAL_SMS) -> int:
        """Returns the most tiles that splitting may add to a step."""
        return max(1, self.programs_to_fill_gpu * sms // (USUAL_SMS * kv_heads))


SHORT = TileKind(SHORT_TILE_ROWS, 4 * USUAL_SMS, 256, programs_per_sm=2)
LONG = TileKind(LONG_TILE_ROWS, 4 * USUAL_SMS, 512, programs_per_sm=1)


class _Block(NamedTuple):
    """Some queries attend to the keys from `begin` up to `end`."""

    queries: Queries
    begin: int
    end: int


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
    sms: int = USUAL_SMS,
) -> Iterator[TilePlan]:
    """Yields the best plan, then plans that need less room, down to one that divides no keys.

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
    plan = partial(_plan, sequences, page_size=page_size, group=group, kv_heads=kv_heads)
    while runs := shared_runs(candidates, min_pages, is_worthwhile):
        if sum([rows[each] for run in runs for each in run.members]) <= MAX_NESTING * sum(rows):
            yield plan(runs, sms=sms)
        min_pages *= 2  # fewer and longer runs
    yield plan([], sms=sms)
    yield plan([], sms=None)


def _plan(
    sequences: list[Queries],
    runs: list[Run],
    page_size: int,
    group: int,
    kv_heads: int,
    sms: int | None,
) -> TilePlan:
    """Shares the keys of `runs`, and splits keys to fill `sms` multiprocessors if that is given."""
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
        blocks.append(_Block(Queries(-len(members), tokens, end + tokens, page_start), begin, end))
    blocks += [
        _Block(each, begin, each.kv_len) for each, begin in zip(sequences, shared_keys, strict=True)
    ]

    short, long = _Tiles(SHORT, group), _Tiles(LONG, group)
    kinds = [
        short if queries.query_len * group <= SHORT_TILE_ROWS else long for queries, _, _ in blocks
    ]
    if sms:
        for tiles in (short, long):
            own = [each for each, kind in zip(blocks, kinds, strict=True) if kind is tiles]
            tiles.balance(own, kv_heads, sms, is_merged=bool(runs))

    partials = [0] * len(sequences)
    for run, block, tiles in zip(runs, blocks, kinds, strict=False):
        so_far = partials[run.members[0]]
        so_far += tiles.add(block, so_far)
        for index in run.members:
            partials[index] = so_far
    for index, at in enumerate(range(len(runs), len(blocks))):
        partials[index] += kinds[at].add(blocks[at], partials[index])

    counts = np.array([0, *partials]).repeat([1] + [each.query_len for each in sequences])
    (short_tiles, short_ranges), (long_tiles, long_ranges) = short.finish(), long.finish()
    return TilePlan(
        short_tiles, long_tiles, short_ranges, long_ranges, np.array(members), counts.cumsum()
    )


class _Tiles:
    """Collects a step's tiles of one kind."""

    def __init__(self, kind: TileKind, group: int) -> None:
        self._kind, self._rows, self._group = kind, kind.rows, group
        self._splits: dict[int, int] = {}  # The key is a block's length, from `in_units`.
        self._fields: list[int] = []

    def balance(self, blocks: list[_Block], kv_heads: int, sms: int, *, is_merged: bool) -> None:
        """Decides how many ways `add` will split each of `blocks`."""
        kind, min_length = self._kind, in_units(self._kind.min_split_keys)
        lengths = [in_units(end - begin) for _, begin, end in blocks]
        if max(lengths, default=0) < 2 * min_length:
            return
        if kind.rows == SHORT_TILE_ROWS:  # Each block is one tile, which attends to all of it.
            tiles = Counter(zip(lengths, lengths, strict=True))
        else:
            tiles = Counter(
                (length, in_units(seen))
                for length, block in zip(lengths, blocks, strict=True)
                for seen in self._keys_seen(block)
            )
        self._splits = choose_splits(
            tiles,
            tiles_in_wave=kind.programs_per_sm * sms / kv_heads,
            spare_tiles=kind.tiles_to_fill_gpu(kv_heads, sms),
            min_length=min_length,
            is_merged=is_merged,
        )

    def _keys_seen(self, block: _Block) -> list[int]:
        """Returns how many of the block's keys the last row of each of its tiles attends to."""
        (_, query_len, kv_len, _), begin, end = block
        rows, group = self._rows, self._group
        last_rows = range(rows - 1, query_len * group + rows - 1, rows)
        return [min(end, kv_len - query_len + row // group + 1) - begin for row in last_rows]

    def add(self, block: _Block, first_partial: int) -> int:
        """Returns how many partial results the block gives each of its tokens."""
        queries, begin, end = block
        query_start, query_len, _, _ = queries
        splits = self._splits.get(in_units(end - begin), 1) if self._splits else 1
        is_whole = splits == 1 and begin == 0 and query_start >= 0
        if splits == 1 and query_len * self._group <= self._rows:  # Most blocks are such decodes.
            self._fields += *queries, 0, begin, end, WHOLE if is_whole else first_partial
            return 0 if is_whole else 1

        share = -(-(end - begin) // (splits * SPLIT_ALIGNMENT)) * SPLIT_ALIGNMENT
        starts = range(begin, end, share)
        for tile, seen in enumerate(self._keys_seen(block)):
            for result, start in enumerate(starts, WHOLE if is_whole else first_partial):
                stop = max(start, min(begin + seen, start + share))
                self._fields += *queries, tile * self._rows, start, stop, result
        return 0 if is_whole else len(starts)

    def finish(self) -> tuple[Ints, Ints]:
        """Returns records and ranges with the most work first, so that programs end together."""
        fields = np.frombuffer(array("i", self._fields), np.int32)
        tiles = fields.reshape(-1, TILE_FIELDS + RANGE_FIELDS)
        if len(tiles) > 1:
            tiles = tiles[
                (tiles[:, TILE_FIELDS] - tiles[:, TILE_FIELDS + 1]).argsort(kind="stable")
            ]
        return tiles[:, :TILE_FIELDS], tiles[:, TILE_FIELDS:]

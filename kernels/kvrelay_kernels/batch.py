"""How a step's work is described to the kernels.

A step is packed into one int32 array, so that it reaches the device in one copy. The Triton
kernels read every length from that array, which lets one CUDA graph serve any step that fits.

For example, with pages of 4 tokens, take a decode at position 5 whose pages are 7 and 2, and then a
new prompt of three tokens whose page is 9. A token's slot is its page times 4, plus its offset:

    positions    5   0   1   2
    slots        9  36  37  38
    page_starts  0   2   2   2      where each token's sequence begins in `pages`
    pages        7   2   9
"""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay_kernels.splits import MOST_SPLITS
from kvrelay_kernels.states import StateBatch
from kvrelay_kernels.tiles import (
    LONG,
    LONG_TILE_ROWS,
    MAX_NESTING,
    MIN_SHARED_KEYS,
    RANGE_FIELDS,
    SHORT,
    SHORT_TILE_ROWS,
    TILE_FIELDS,
    USUAL_SMS,
    WHOLE,
    Queries,
    TilePlan,
    tile_plans,
)

Ints = NDArray[np.int32]

# It decides only how finely work is split, so a wrong number costs time and nothing else.
USUAL_KV_HEADS = 8

# Triton compiles another variant for a pointer that is not 16-byte aligned.
_ALIGNMENT_INTS = 4
_NOT_GIVEN = Tensor()


class Span(NamedTuple):
    """A span is one sequence's share of a step: its tokens from `start` on, and all its pages."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]


class Launches(IntEnum):
    """A step needs the attention kernels up to one of these. The most often needed comes first."""

    SHORT_TILES = 0
    MERGE = 1
    LONG_TILES = 2


@dataclass(frozen=True)
class RaggedBatch:
    """A batch is a step on the device. Padding tokens have slot -1 and belong to no tile."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    short_tiles: Tensor
    long_tiles: Tensor
    pages: Tensor
    # A batch that is made without these divides no keys: each tile has all of its sequence's.
    short_ranges: Tensor = _NOT_GIVEN
    long_ranges: Tensor = _NOT_GIVEN
    members: Tensor = _NOT_GIVEN
    partial_starts: Tensor = _NOT_GIVEN
    max_partials: int = 0
    # The reference ops keep here what serves every layer, so a batch must not outlive its step.
    memo: dict[Hashable, Any] = field(default_factory=dict, compare=False, repr=False)
    # For each token, where its sequence's page ids begin in `pages`. CPU attention needs no tiles.
    page_starts: Tensor = _NOT_GIVEN
    states: StateBatch | None = None  # for layers that keep a recurrent state

    def __post_init__(self) -> None:
        if self.page_starts is _NOT_GIVEN:
            starts = vars(self)["page_starts"] = self.tokens.new_zeros(len(self.tokens))
            for first, count, _, page_start, _ in (
                self.short_tiles.tolist() + self.long_tiles.tolist()
            ):
                if first >= 0:
                    starts[first : first + count] = page_start
        if self.partial_starts is not _NOT_GIVEN:
            return
        unused = self.tokens.new_zeros(len(self.tokens) + 1)
        vars(self).update(members=unused, partial_starts=unused)
        for name, tiles in (("short_ranges", self.short_tiles), ("long_ranges", self.long_tiles)):
            ranges = vars(self)[name] = tiles.new_zeros(len(tiles), RANGE_FIELDS)
            ranges[:, 1], ranges[:, 2] = tiles[:, 2], WHOLE


@dataclass(frozen=True)
class SamplingBatch:
    """Settings for each row of logits. The filters apply in the order top-k, top-p, min-p."""

    temperature: Tensor  # float32; 0 is greedy
    noise_keys: Tensor  # int64; with a token's id, it fixes that token's Gumbel noise
    filters: Tensor | None = None  # float32 [rows, 3]; (0, 1, 0) keeps every token


@dataclass(frozen=True)
class BatchLayout:
    """A layout says how much room each part of a packed step has. The page ids come last."""

    num_tokens: int
    num_short_tiles: int
    num_long_tiles: int
    num_members: int = 0
    num_partials: int = 0

    @classmethod
    def for_any_step(
        cls,
        num_tokens: int,
        max_sequences: int,
        group: int,
        kv_heads: int = USUAL_KV_HEADS,
        sms: int = USUAL_SMS,
    ) -> "BatchLayout":
        """Returns a layout that holds any step of up to `num_tokens` tokens.

        It has room for the splits on a GPU of `sms` multiprocessors, and for any grouping of the
        sequences behind shared prefixes. Prefixes within prefixes get what room that leaves.
        """

        def long_tiles(most_blocks: int) -> int:
            blocks = min(num_tokens // cls.shortest_long_query(group), most_blocks)
            return blocks + (num_tokens * group - 1) // LONG_TILE_ROWS if blocks else 0

        sequences = min(num_tokens, max_sequences)
        short = sequences + sequences // 2
        long = long_tiles(sequences) + long_tiles(sequences // 2)
        short_splits = min(SHORT.tiles_to_fill_gpu(kv_heads, sms), short * MOST_SPLITS)
        long_splits = min(LONG.tiles_to_fill_gpu(kv_heads, sms), long * MOST_SPLITS)
        members = MAX_NESTING * num_tokens
        split_rows = short_splits * SHORT_TILE_ROWS + long_splits * LONG_TILE_ROWS
        partials = num_tokens + members + split_rows // group
        return cls(num_tokens, short + short_splits, long + long_splits, members, partials)

    @staticmethod
    def shortest_long_query(group: int) -> int:
        """Returns the fewest tokens that do not fit one short tile."""
        return SHORT_TILE_ROWS // group + 1

    @property
    def header_size(self) -> int:
        return self._sections["pages"].start or 0

    @cached_property
    def _sections(self) -> dict[str, slice]:
        sizes = {
            "tokens": self.num_tokens,
            "positions": self.num_tokens,
            "slots": self.num_tokens,
            "page_starts": self.num_tokens,
            "short_tiles": self.num_short_tiles * TILE_FIELDS,
            "long_tiles": self.num_long_tiles * TILE_FIELDS,
            "short_ranges": self.num_short_tiles * RANGE_FIELDS,
            "long_ranges": self.num_long_tiles * RANGE_FIELDS,
            "members": self.num_members,
            "partial_starts": self.num_tokens + 1,
        }
        starts = [0, *accumulate(size + -size % _ALIGNMENT_INTS for size in sizes.values())]
        header = zip(sizes.items(), starts, strict=False)
        sections = {name: slice(start, start + size) for (name, size), start in header}
        return sections | {"pages": slice(starts[-1], None)}

    def view(self, packed: Tensor, launches: Launches = Launches.LONG_TILES) -> RaggedBatch:
        """The batch has no room for the work of kernels past `launches`, so they do not run."""
        parts = {name: packed[section] for name, section in self._sections.items()}
        long_tiles = self.num_long_tiles if launches >= Launches.LONG_TILES else 0
        for kind, count in (("short", self.num_short_tiles), ("long", long_tiles)):
            for name, fields in ((f"{kind}_tiles", TILE_FIELDS), (f"{kind}_ranges", RANGE_FIELDS)):
                parts[name] = parts[name].view(-1, fields)[:count]
        max_partials = self.num_partials if launches >= Launches.MERGE else 0
        return RaggedBatch(**parts, max_partials=max_partials, memo={}, states=None)

    def launches(self, packed: Ints) -> Launches:
        if packed[self._sections["long_tiles"]].any():
            return Launches.LONG_TILES
        has_partials = packed[self._sections["partial_starts"]][-1]
        return Launches.MERGE if has_partials else Launches.SHORT_TILES

    def _holds(self, plan: TilePlan) -> bool:
        short, long, members, partials = _room_for(plan)
        tiles_fit = short <= self.num_short_tiles and long <= self.num_long_tiles
        return tiles_fit and members <= self.num_members and partials <= self.num_partials


def _room_for(plan: TilePlan) -> tuple[int, int, int, int]:
    partials = int(plan.partial_starts[-1])
    return len(plan.short_tiles), len(plan.long_tiles), len(plan.members), partials


def pack_step(
    spans: Sequence[Span],
    page_size: int,
    group: int,
    layout: BatchLayout | None = None,
    kv_heads: int = USUAL_KV_HEADS,
    sms: int = USUAL_SMS,
) -> tuple[Ints, BatchLayout]:
    """Packs a step, padded to `layout` if one is given.

    `group` is the number of query heads to a KV head, and `sms` is the GPU's multiprocessors.
    """
    all_tokens: list[int] = []
    all_pages = array("i")
    sequences: list[Queries] = []
    cached_pages = {}
    for index, (tokens, start, pages) in enumerate(spans):
        query_len, page_start = len(tokens), len(all_pages)
        sequences.append(Queries(len(all_tokens), query_len, start + query_len, page_start))
        all_tokens += tokens
        all_pages.extend(pages)
        if start >= MIN_SHARED_KEYS:
            cached_pages[index] = all_pages[page_start : page_start + start // page_size].tobytes()

    num_tokens, page_ids = len(all_tokens), np.asarray(all_pages)
    fields = np.fromiter(chain.from_iterable(sequences), np.int64).reshape(-1, 4)
    query_starts, query_lens, kv_lens, page_starts = fields.repeat(fields[:, 1], axis=0).T
    positions = kv_lens - query_lens + np.arange(num_tokens) - query_starts
    page_indices, offsets = np.divmod(positions, page_size)
    slots = page_ids[page_starts + page_indices] * page_size + offsets

    for plan in tile_plans(sequences, cached_pages, page_size, group, kv_heads, sms):
        layout = layout or BatchLayout(num_tokens, *_room_for(plan))
        if layout._holds(plan):
            break
    else:
        raise ValueError(f"{num_tokens} tokens of {len(spans)} sequences overflow {layout}")

    packed = np.zeros(layout.header_size + len(page_ids), dtype=np.int32)
    sections = layout._sections
    packed[sections["slots"]] = -1
    packed[sections["partial_starts"]] = plan.partial_starts[-1]
    step = {"tokens": np.asarray(all_tokens), "positions": positions, "slots": slots}
    step |= {"page_starts": page_starts, "pages": page_ids}
    for name, values in (step | plan._asdict()).items():
        if values.size:
            packed[sections[name]][: values.size] = values.ravel()
    return packed, layout

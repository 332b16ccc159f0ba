"""How a step's work is described to the kernels.

A step is packed into one int32 array, so that it reaches the device in one copy. The Triton
kernels read every length from that array, which lets one CUDA graph serve any step that fits.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]

# A tile is a run of one sequence's (query token, head of a KV group) rows. Its record holds
# query_start, query_len, kv_len, page_start and first_row; a record of zeros is padding.
TILE_FIELDS = 5
SHORT_TILE_ROWS = 16
LONG_TILE_ROWS = 128

# Triton compiles another variant for a pointer that is not 16-byte aligned.
_ALIGNMENT_INTS = 4


class Span(NamedTuple):
    """One sequence's share of a step: tokens at positions `start` onward, and all its pages."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]


@dataclass(frozen=True)
class RaggedBatch:
    """A step on the device. Padding tokens have slot -1 and belong to no tile."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    short_tiles: Tensor
    long_tiles: Tensor
    pages: Tensor
    # What the twins work out once for all layers. So a batch must not outlive its step.
    memo: dict[Hashable, Any] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class SamplingBatch:
    """Settings for each row of logits. The filters apply in the order top-k, top-p, min-p."""

    temperature: Tensor  # float32; 0 is greedy
    noise_keys: Tensor  # int64; with a token's id, it fixes that token's Gumbel noise
    filters: Tensor | None = None  # float32 [rows, 3]; (0, 1, 0) keeps every token


@dataclass(frozen=True)
class BatchLayout:
    """How many tokens and tiles a packed step has room for. Its page ids come last."""

    num_tokens: int
    num_short_tiles: int
    num_long_tiles: int

    @classmethod
    def for_any_step(cls, num_tokens: int, max_sequences: int, group: int) -> "BatchLayout":
        """Room for every way of dividing up to `num_tokens` between sequences."""
        long_sequences = min(num_tokens // cls.shortest_long_query(group), max_sequences)
        long_tiles = long_sequences + (num_tokens * group - 1) // LONG_TILE_ROWS
        return cls(num_tokens, min(num_tokens, max_sequences), long_tiles if long_sequences else 0)

    @staticmethod
    def shortest_long_query(group: int) -> int:
        """The fewest tokens that do not fit one short tile."""
        return SHORT_TILE_ROWS // group + 1

    @property
    def header_size(self) -> int:
        return self._sections()[-1].start or 0

    def _sections(self) -> list[slice]:
        sizes = [self.num_tokens] * 3
        sizes += [self.num_short_tiles * TILE_FIELDS, self.num_long_tiles * TILE_FIELDS]
        starts = [0, *accumulate(size + -size % _ALIGNMENT_INTS for size in sizes)]
        header = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
        return [*header, slice(starts[-1], None)]

    def view(self, packed: Tensor) -> RaggedBatch:
        tokens, positions, slots, short, long, pages = (packed[part] for part in self._sections())
        return RaggedBatch(
            tokens, positions, slots, short.view(-1, TILE_FIELDS), long.view(-1, TILE_FIELDS), pages
        )


def pack_step(
    spans: Sequence[Span], page_size: int, group: int, layout: BatchLayout | None = None
) -> tuple[Ints, BatchLayout]:
    """Packs a step, padded to `layout` if one is given. `group` is query heads per KV head."""
    query_lens = np.array([len(span.tokens) for span in spans])
    kv_starts = np.array([span.start for span in spans])
    query_starts = _starts(query_lens)
    page_starts = _starts(np.array([len(span.pages) for span in spans]))
    tokens = np.concatenate([span.tokens for span in spans])
    pages = np.concatenate([span.pages for span in spans])

    positions = np.repeat(kv_starts, query_lens) + _count_within(query_lens)
    token_pages = pages[np.repeat(page_starts, query_lens) + positions // page_size]
    slots = token_pages * page_size + positions % page_size

    sequences = np.stack([query_starts, query_lens, kv_starts + query_lens, page_starts], axis=1)
    is_short = query_lens < BatchLayout.shortest_long_query(group)
    short = _tiles(sequences[is_short], group, SHORT_TILE_ROWS)
    long = _tiles(sequences[~is_short], group, LONG_TILE_ROWS)

    layout = layout or BatchLayout(len(tokens), len(short), len(long))
    packed = np.zeros(layout.header_size + len(pages), dtype=np.int32)
    sections = [packed[part] for part in layout._sections()]
    sections[2].fill(-1)
    contents = (tokens, positions, slots, short.ravel(), long.ravel(), pages)
    for section, values in zip(sections, contents, strict=True):
        section[: len(values)] = values
    return packed, layout


def _starts(lengths: Ints) -> Ints:
    starts: Ints = np.cumsum(lengths) - lengths
    return starts


def _count_within(lengths: Ints) -> Ints:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    counts: Ints = np.arange(lengths.sum()) - np.repeat(_starts(lengths), lengths)
    return counts


def _tiles(sequences: Ints, group: int, tile_rows: int) -> Ints:
    counts = -(-sequences[:, 1] * group // tile_rows)
    first_rows = _count_within(counts) * tile_rows
    return np.column_stack([np.repeat(sequences, counts, axis=0), first_rows])

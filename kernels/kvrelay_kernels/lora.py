"""How low-rank adapters (LoRA), and the tokens that use each, are described to the kernels.

A step's tokens are grouped into tiles by adapter. The tiles are data, so one graph serves any mix.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A tile is its adapter's slot, and then this many tokens. What it lacks of either is `NONE`.
TILE_TOKENS = 16
NONE = -1
BLOCK = 16  # the kernels take this many ranks, or outputs, at a time


@dataclass(frozen=True, eq=False)
class LoraWeights:
    """These are every slot's adapter for one matrix, each *part* of whose outputs has its own."""

    down: Tensor  # `[slots, parts, inputs, max_rank]`, with zeros after an adapter's own rank
    up: Tensor  # `[slots, max_rank, outputs + BLOCK]`, likewise, and scaled
    ranks: Tensor  # int32 `[slots, parts]`; 0 leaves a part as it is
    bounds: Tensor  # int32: where each part's outputs begin, and then where the last one's end
    widest: int  # of the parts

    @classmethod
    def zeros(
        cls, slots: int, max_rank: int, inputs: int, widths: Sequence[int], like: Tensor
    ) -> "LoraWeights":
        max_rank += -max_rank % BLOCK
        return cls(
            like.new_zeros(slots, len(widths), inputs, max_rank),
            like.new_zeros(slots, max_rank, sum(widths) + BLOCK),
            like.new_zeros(slots, len(widths), dtype=torch.int32),
            torch.tensor([0, *accumulate(widths)], dtype=torch.int32, device=like.device),
            max(widths),
        )


def most_tiles(num_tokens: int, slots: int) -> int:
    return min(num_tokens, num_tokens // TILE_TOKENS + slots)


def pack_tiles(lengths: Sequence[int], slots: Sequence[int], room: int = 0) -> NDArray[np.int32]:
    """Takes each span's tokens and its adapter's slot. Pads the result to `room` tiles."""
    tokens: defaultdict[int, list[int]] = defaultdict(list)
    for end, length, slot in zip(accumulate(lengths), lengths, slots, strict=True):
        if slot != NONE:
            tokens[slot] += range(end - length, end)
    tiles = [
        [slot, *own[at : at + TILE_TOKENS]]
        for slot, own in tokens.items()
        for at in range(0, len(own), TILE_TOKENS)
    ]
    packed = np.full((max(room, len(tiles)), 1 + TILE_TOKENS), NONE, np.int32)
    for row, tile in zip(packed, tiles, strict=False):
        row[: len(tile)] = tile
    return packed

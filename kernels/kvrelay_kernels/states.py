"""How a step is described to layers that keep a recurrent state in place of KV.

A sequence's span begins from the state in one slot, and may store its state in others on the way.
The tokens up to each store are a segment, and so are any after the last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# It holds zeros, which are the state before a first token. As a target it stands for no store.
NULL_SLOT = 0
_TOKEN_FIELDS = 4


class StateSpan(NamedTuple):
    """Only its last store may go to its source, and no other span may use a slot that it writes."""

    length: int
    source: int = NULL_SLOT
    stores: Sequence[tuple[int, int]] = ()  # after how many of its tokens, and to which slot


@dataclass(frozen=True)
class StateBatch:
    starts: Tensor  # each span's first token, and then the last one's end; padding has no length
    # Each of these has an entry for every token.
    sources: Tensor
    offsets: Tensor  # within its span
    stops: Tensor  # the end of its segment
    targets: Tensor  # where its segment stores the state


class StateLayout(NamedTuple):
    num_tokens: int
    num_spans: int

    @property
    def size(self) -> int:
        return _TOKEN_FIELDS * self._stride + self.num_spans + 1

    @property
    def _stride(self) -> int:
        return self.num_tokens + -self.num_tokens % 4  # Triton specializes on a pointer's alignment

    def view(self, packed: Tensor) -> StateBatch:
        by_token = _TOKEN_FIELDS * self._stride
        fields = packed[:by_token].view(_TOKEN_FIELDS, -1)[:, : self.num_tokens]
        return StateBatch(packed[by_token : self.size], *fields.unbind())

    def pack(self, spans: Sequence[StateSpan]) -> NDArray[np.int32]:
        starts, segments = [0], []
        for length, source, stores in spans:
            first = starts[-1]
            segments += [(source, first, first + count, slot) for count, slot in stores]
            if not stores or stores[-1][0] < length:
                segments.append((source, first, first + length, NULL_SLOT))
            starts.append(first + length)
        table = np.array(segments)
        fields = table.repeat(np.diff(table[:, 2], prepend=0), axis=0).T
        fields[1] = np.arange(starts[-1]) - fields[1]

        packed, by_token = np.zeros(self.size, np.int32), _TOKEN_FIELDS * self._stride
        packed[:by_token].reshape(_TOKEN_FIELDS, -1)[:, : starts[-1]] = fields
        packed[by_token:] = starts + starts[-1:] * (self.num_spans - len(spans))
        return packed


@dataclass(frozen=True, kw_only=True, eq=False)
class DeltaWeights:
    """These are a gated delta net's small weights, all in float32.

    For each key head, a state holds the convolution's last inputs, as `[taps - 1, channels]` of
    that head's query, key and values. Then it holds `[value heads, key_dim, value_dim]`.
    """

    taps: Tensor  # `[taps, channels]`, of all the queries, keys and values; the oldest comes first
    rates: Tensor  # `[value_heads]`, which times a time step give the log of a decay
    step_bias: Tensor  # `[value_heads]`
    norm: Tensor  # `[value_dim]`
    key_dim: int
    eps: float

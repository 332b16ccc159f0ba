"""Keeps the model's hidden states for as long as the MTP layer may need them.

That layer reads the hidden state of the token before. A span that begins a page finds it in the
page before, which may have come from any cache or worker. Any other span follows one of the same
sequence on this worker, whose last few rows are kept.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.device import upload
from kvrelay.engine.scheduler import Chunk
from kvrelay.engine.sequence import Sequence
from kvrelay.kvcache.hashing import Tokens
from kvrelay.kvcache.radix import Lease
from kvrelay.models.base import Model

BEFORE_FIRST = 0  # this row holds zeros


class _Recent(NamedTuple):
    lease: Lease | None
    first: int  # the position of the first row
    tokens: Tokens  # that the rows were computed from
    rows: list[int]


class HiddenStates:
    def __init__(self, model: Model, pool: Tensor) -> None:
        self._size, self._page_size = model.config.hidden_size, pool.shape[3]
        # Under tensor parallelism only rank 0 has these, and it always has the first head.
        self._page_ends = pool[1 - model.config.mtp_pool_layers :, :, :, :, 0].movedim(2, 0)
        self._rows = torch.zeros(1, self._size, dtype=model.dtype, device=model.device)
        self._recent: dict[Sequence, _Recent] = {}

    def shift(self, chunks: list[Chunk[Any]], hidden: Tensor) -> Tensor:
        """Takes a step's `[tokens, hidden]`, and returns those of the tokens before."""
        size, first_new = self._page_size, len(self._rows)
        row, first_resumed = first_new, first_new + len(hidden)
        previous: list[int] = []
        resumed: list[int] = []
        ended: dict[int, int] = {}
        for sequence, start, end in chunks:
            pages, before = sequence.lease.pages, BEFORE_FIRST
            if start % size:
                recent = self._recent[sequence]
                before = recent.rows[start - 1 - recent.first]
            elif start:
                before = first_resumed + len(resumed)
                resumed.append(pages[start // size - 1])
            rows = [before, *range(row, row := row + end - start)]  # from position `start - 1` on
            previous += rows[:-1]
            for page in range(start // size, end // size):
                ended[pages[page]] = rows[(page + 1) * size - start]
            # Tokens that are not committed may be taken back, or run again.
            first = max(start, min(end, sequence.num_committed)) - 1
            tokens = sequence.tokens[first:end]
            self._recent[sequence] = _Recent(
                sequence.lease, first, tokens, rows[first - start + 1 :]
            )

        table = torch.cat([self._rows, hidden, self._read(resumed)])
        self._write(list(ended), self._select(table, list(ended.values())))
        self._keep_recent(table)
        return self._select(table, previous)

    def row_before_last(self, sequence: Sequence) -> int | None:
        """Finds the hidden state from which its last committed token came, if that is here."""
        recent, end = self._recent.get(sequence), sequence.num_committed - 1
        if not recent or recent.lease is not sequence.lease or end <= recent.first:
            return None
        is_computed = recent.tokens[: end - recent.first] == sequence.tokens[recent.first : end]
        return recent.rows[end - 1 - recent.first] if is_computed else None

    def rows(self, rows: list[int]) -> Tensor:
        return self._select(self._rows, rows)

    def _keep_recent(self, table: Tensor) -> None:
        kept, recents = [BEFORE_FIRST], {}
        for sequence, recent in self._recent.items():
            if recent.lease is sequence.lease:
                rows = range(len(kept), len(kept) + len(recent.rows))
                recents[sequence] = recent._replace(rows=list(rows))
                kept += recent.rows
        self._rows, self._recent = self._select(table, kept), recents

    def _read(self, pages: list[int]) -> Tensor:
        stored = self._select(self._page_ends, pages).flatten(1)
        return stored[:, : self._size].to(self._rows.dtype)

    def _write(self, pages: list[int], rows: Tensor) -> None:
        ends, limit = self._page_ends, torch.finfo(self._page_ends.dtype).max
        padded = F.pad(rows.clamp(-limit, limit), (0, ends[0].numel() - self._size))
        ends[upload(pages, np.int64, rows.device)] = padded.unflatten(1, ends.shape[1:]).to(
            ends.dtype
        )

    @staticmethod
    def _select(table: Tensor, rows: list[int]) -> Tensor:
        return table[upload(rows, np.int64, table.device)]

"""Divides a step between as few calls of dense attention as pays.

Sequences with a common prefix form a bundle: their queries go in one call, over the union of their
keys, and a mask keeps each to its own. One-token sequences of like length are padded to a batch.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay_kernels.batch import RaggedBatch
from kvrelay_kernels.prefixes import common_pages

Indices = NDArray[np.int64]

# Costs measured on CPU, in units of one token's attention to one key.
COPY_COST = 8  # to bring a key from the pool
CALL_COST = 1000
MAX_BATCH_KEYS = 4096  # a batch's copy of its keys should stay in the cache

# torch's CPU attention skips hidden keys only 512 at a time, and only if it is given no mask.
# So the queries of all but long, uncached prompts go in blocks, each with the keys that it sees.
BLOCK_QUERIES = 128
LONG_PROMPT = 2048


class _Sequence(NamedTuple):
    cached_pages: bytes  # the full pages before its first query
    tokens: range  # its rows in the step
    slots: Indices  # of the keys that its queries see, which end with their own


class Call(NamedTuple):
    tokens: Indices  # [batch, queries]
    slots: Indices  # [batch, keys]
    visible: NDArray[np.bool_] | None  # [batch, queries, keys]; None if causal attention will do


def plan_calls(
    batch: RaggedBatch, page_size: int, window: int | None, hides_first_key: bool = False
) -> list[Call]:
    calls, singles = [], []
    sequences = _sequences(batch, page_size, window, hides_first_key)
    for bundle in _bundles(sorted(sequences, key=_by_pages), page_size):
        if len(bundle) == 1 and len(bundle[0][0].tokens) == 1:
            singles.append(bundle[0][0])
        else:
            calls.append(_bundled_call(bundle, window))
    return calls + [_padded_call(each) for each in _batches(singles)]


def _by_pages(sequence: _Sequence) -> bytes:
    return sequence.cached_pages


def _sequences(
    batch: RaggedBatch, page_size: int, window: int | None, hides_first_key: bool
) -> Iterator[_Sequence]:
    tiles = batch.short_tiles.tolist() + batch.long_tiles.tolist()
    all_pages = batch.pages.cpu().numpy()
    sequences = {tuple(tile[:4]) for tile in tiles if tile[0] >= 0 and tile[1]}  # none shared
    for query_start, query_len, kv_len, page_start in sequences:
        pages = all_pages[page_start : page_start + -(-kv_len // page_size)]
        slots = (pages[:, None] * np.int64(page_size) + np.arange(page_size)).ravel()
        is_long_prompt = query_len == kv_len >= LONG_PROMPT and not window
        block = query_len if is_long_prompt else BLOCK_QUERIES
        alone = int(hides_first_key and query_len == kv_len)  # the first token sees other keys
        for first, end in pairwise([*range(alone), *range(alone, query_len, block), query_len]):
            tokens = range(query_start + first, query_start + end)
            start = kv_len - query_len + first
            first_key = max(0, start - window + 1) if window else 0
            first_key = max(first_key, int(hides_first_key and start > 0))
            cached_pages = b"" if first_key else pages[: start // page_size].tobytes()
            yield _Sequence(cached_pages, tokens, slots[first_key : start + len(tokens)])


def _cost(tokens: int, keys: int) -> int:
    return keys * (COPY_COST + tokens)


def _bundles(sequences: list[_Sequence], page_size: int) -> Iterator[list[tuple[_Sequence, int]]]:
    """Each member comes with the number of keys that it shares with the one before it."""
    bundle: list[tuple[_Sequence, int]] = []
    tokens = keys = 0
    for each in sequences:
        shared = common_pages(bundle[-1][0].cached_pages, each.cached_pages) if bundle else 0
        shared *= page_size
        joined = tokens + len(each.tokens), keys + len(each.slots) - shared
        if _cost(*joined) < _cost(tokens, keys) + _cost(len(each.tokens), len(each.slots)):
            bundle.append((each, shared))
            tokens, keys = joined
        else:
            if bundle:
                yield bundle
            bundle, tokens, keys = [(each, 0)], len(each.tokens), len(each.slots)
    if bundle:
        yield bundle


def _bundled_call(bundle: list[tuple[_Sequence, int]], window: int | None) -> Call:
    tokens = np.concatenate([each.tokens for each, _ in bundle])
    slots = np.concatenate([each.slots[shared:] for each, shared in bundle])
    if len(bundle) == 1 and len(tokens) == len(slots) <= (window or len(slots)):
        return Call(tokens[None], slots[None], None)

    visible = np.zeros((len(tokens), len(slots)), dtype=bool)
    row, num_columns, columns = 0, 0, np.arange(0)
    for each, shared in bundle:
        queries, keys = len(each.tokens), len(each.slots)
        columns = np.concatenate([columns[:shared], num_columns + np.arange(keys - shared)])
        seen = np.tri(queries, keys, keys - queries, dtype=bool)
        if window:
            seen &= ~np.tri(queries, keys, keys - queries - window, dtype=bool)
        visible[row : row + queries, columns if shared else slice(keys)] = seen
        row, num_columns = row + queries, num_columns + keys - shared
    return Call(tokens[None], slots[None], visible[None])


def _batches(singles: list[_Sequence]) -> Iterator[list[_Sequence]]:
    batch: list[_Sequence] = []
    for each in sorted(singles, key=lambda each: -len(each.slots)):
        if batch:
            longest = len(batch[0].slots)
            is_full = (len(batch) + 1) * longest > MAX_BATCH_KEYS
            if is_full or _cost(1, longest - len(each.slots)) > CALL_COST:
                yield batch
                batch = []
        batch.append(each)
    if batch:
        yield batch


def _padded_call(batch: list[_Sequence]) -> Call:
    batch = sorted(batch, key=lambda each: each.tokens.start)
    lengths = np.array([len(each.slots) for each in batch])
    # Padding repeats real keys: a slot that was never written may hold NaN, which no mask hides.
    slots = np.stack([np.resize(each.slots, lengths.max()) for each in batch])
    visible = np.arange(lengths.max()) < lengths[:, None, None]
    tokens = np.array([each.tokens for each in batch])
    return Call(tokens, slots, None if visible.all() else visible)

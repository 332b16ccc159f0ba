import random

import pytest
import torch

from kvrelay_kernels import reference, triton_ops
from kvrelay_kernels.batch import BatchLayout, RaggedBatch, Span
from kvrelay_kernels.reference.bundles import plan_calls
from kvrelay_kernels.triton_ops import attention
from tests.support.kernels import (
    attention_by_definition,
    on_device,
    random_kv,
    random_step,
    random_tree,
)

MIXED = [(0, 1), (150, 1), (33, 2), (0, 70), (95, 37)]


def make(target, lengths, *, group=3, kv_heads=2, head_dim=64, page_size=16, layout=None):
    batch, spans, _ = random_step(lengths, page_size, group, target.device, layout)
    kv = random_kv(target, spans, page_size, kv_heads, head_dim)
    return target.randn(len(batch.tokens), kv_heads * group, head_dim), kv, batch, spans


@pytest.mark.parametrize("window", [None, 1, 40])
def test_twin_equals_the_definition(target, window):
    queries, kv, batch, spans = make(target, MIXED)
    actual = reference.paged_attention(queries, kv, batch, window)
    target.assert_close(actual, attention_by_definition(queries, kv, spans, window))


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("cached", [0, 37])
def test_twin_equals_the_definition_on_a_chunk_of_several_blocks(target, window, cached):
    queries, kv, batch, spans = make(target, [(cached, 300)], head_dim=8)
    actual = reference.paged_attention(queries, kv, batch, window)
    target.assert_close(actual, attention_by_definition(queries, kv, spans, window))


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("lengths", [[(70, 1)], [(0, 70)], [(37, 200), (5, 1), (40, 3)]])
def test_twin_equals_the_definition_on_pages_in_a_row_in_any_layer(target, window, lengths):
    spans = [
        Span([0] * new, cached, range(1 + 20 * index, 20 * (index + 1)))
        for index, (cached, new) in enumerate(lengths)
    ]
    batch = on_device(spans, 16, 3, target.device)
    queries = target.randn(len(batch.tokens), 6, 8)
    for kv in torch.stack([random_kv(target, spans, 16, 2, 8) for _layer in range(2)]):
        actual = reference.paged_attention(queries, kv, batch, window)
        target.assert_close(actual, attention_by_definition(queries, kv, spans, window))


def test_a_batch_of_tiles_alone_divides_no_keys(target):
    queries, kv, full, spans = make(target, MIXED)
    fields = full.tokens, full.positions, full.slots, full.short_tiles, full.long_tiles, full.pages
    actual = triton_ops.paged_attention(queries, kv, RaggedBatch(*fields), None)
    target.assert_close(actual, attention_by_definition(queries, kv, spans, None))


def test_twin_equals_the_definition_on_any_tree_of_prefixes(target):
    rng = random.Random(0)
    for _ in range(30):
        page_size, group = rng.choice([1, 4, 16]), rng.choice([1, 3])
        window = rng.choice([None, None, 3, 70])
        spans = random_tree(rng, page_size, rng.randint(1, 10), run_pages=5)
        batch = on_device(spans, page_size, group, target.device)
        queries = target.randn(len(batch.tokens), 2 * group, 8)
        for _layer in range(2):
            kv = random_kv(target, spans, page_size, 2, 8)
            actual = reference.paged_attention(queries, kv, batch, window)
            target.assert_close(actual, attention_by_definition(queries, kv, spans, window))


def test_twin_copies_a_shared_prefix_once_and_batches_the_other_decodes():
    spans = [Span([0], 800 + own, [*range(50), 50 + own]) for own in range(8)]
    spans += [Span([0], 10 + own, [60 + own]) for own in range(4)]
    calls = plan_calls(on_device(spans, 16, 3, "cpu"), 16, None)
    assert [call.slots.shape for call in calls] == [(1, 800 + sum(range(1, 9))), (4, 14)]


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ({"group": 1, "head_dim": 128}, None),
        ({"group": 3}, None),
        ({"group": 4, "head_dim": 128, "page_size": 64}, 40),
        ({"group": 7, "kv_heads": 1, "page_size": 5}, 1),
        ({"group": 20, "kv_heads": 1, "head_dim": 24}, 100),
        ({"group": 1, "kv_heads": 1, "head_dim": 256}, 50),
    ],
)
def test_kernel_matches_twin(target, shape, window):
    queries, kv, batch, _ = make(target, MIXED, **shape)
    target.assert_close(
        triton_ops.paged_attention(queries, kv, batch, window),
        reference.paged_attention(queries, kv, batch, window),
    )


@pytest.mark.parametrize("window", [None, 300])
def test_long_sequences_are_split_between_programs(target, window, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SPLITS", 2)  # so that the merge takes several turns
    queries, kv, batch, _ = make(target, [(800, 1), (1010, 20)], kv_heads=1, page_size=64)
    assert len(batch.short_tiles) == 3 and len(batch.long_tiles) == 2
    target.assert_close(
        triton_ops.paged_attention(queries, kv, batch, window),
        reference.paged_attention(queries, kv, batch, window),
    )


def test_padding_tiles_change_nothing(target):
    layout = BatchLayout.for_any_step(16, max_sequences=8, group=3)
    queries, kv, batch, _ = make(target, [(20, 1), (70, 1), (3, 7)], layout=layout)
    target.assert_close(
        triton_ops.paged_attention(queries, kv, batch, None)[:9],
        reference.paged_attention(queries, kv, batch, None)[:9],
    )

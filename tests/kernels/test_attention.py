import pytest
import torch

from kvrelay_kernels import triton_ops, twins
from kvrelay_kernels.batch import BatchLayout
from kvrelay_kernels.triton_ops import attention
from tests.support.kernels import random_step

MIXED = [(0, 1), (150, 1), (33, 2), (0, 70), (95, 37)]


def make(target, lengths, *, group=3, kv_heads=2, head_dim=64, page_size=16, layout=None):
    batch, spans, pages = random_step(lengths, page_size, group, target.device, layout)
    kv = target.randn(2, pages, page_size, kv_heads, head_dim)
    # Slots past a sequence's end hold whatever was there before, which can be NaN.
    is_written = torch.zeros(pages * page_size, dtype=torch.bool, device=target.device)
    for span in spans:
        is_written[slots_of(span, page_size)] = True
    kv.flatten(1, 2)[:, ~is_written] = float("nan")
    return target.randn(len(batch.tokens), kv_heads * group, head_dim), kv, batch, spans


def slots_of(span, page_size):
    positions = range(span.start + len(span.tokens))
    return [span.pages[at // page_size] * page_size + at % page_size for at in positions]


@pytest.mark.parametrize("window", [None, 1, 40])
def test_twin_equals_the_definition(target, window):
    queries, kv, batch, spans = make(target, MIXED)
    expected, row = [], 0
    for span in spans:
        keys, values = kv.flatten(1, 2)[:, slots_of(span, 16)].double().repeat_interleave(3, dim=2)
        for end in range(span.start + 1, span.start + len(span.tokens) + 1):
            seen = slice(max(0, end - window) if window else 0, end)
            scores = torch.einsum("hd,khd->hk", queries[row].double(), keys[seen]) / 8
            expected.append(torch.einsum("hk,khd->hd", scores.softmax(-1), values[seen]))
            row += 1
    actual = twins.paged_attention(queries, kv, batch, window)
    target.assert_close(actual, torch.stack(expected).to(target.dtype))


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ({"group": 1, "head_dim": 128}, None),
        ({"group": 3}, None),
        ({"group": 4, "head_dim": 128, "page_size": 64}, 40),
        ({"group": 7, "kv_heads": 1, "page_size": 5}, 1),
        ({"group": 20, "kv_heads": 1, "head_dim": 24}, 100),
    ],
)
def test_kernel_matches_twin(target, shape, window, splits, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SPLITS", splits)
    queries, kv, batch, _ = make(target, MIXED, **shape)
    target.assert_close(
        triton_ops.paged_attention(queries, kv, batch, window),
        twins.paged_attention(queries, kv, batch, window),
    )


def test_one_long_sequence_is_split_between_many_programs(target):
    queries, kv, batch, _ = make(target, [(1500, 1)], head_dim=128)
    target.assert_close(
        triton_ops.paged_attention(queries, kv, batch, None),
        twins.paged_attention(queries, kv, batch, None),
    )


def test_padding_tiles_change_nothing(target, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SPLITS", 2)
    layout = BatchLayout.for_any_step(16, max_sequences=8, group=3)
    queries, kv, batch, _ = make(target, [(20, 1), (70, 1), (3, 7)], layout=layout)
    target.assert_close(
        triton_ops.paged_attention(queries, kv, batch, None)[:9],
        twins.paged_attention(queries, kv, batch, None)[:9],
    )

"""Shared prefixes and split keys: the plan, the kernels that follow it, and a served step."""

import random
from collections import Counter

import pytest
import torch

from kvrelay.engine.graphs import StepGraphs
from kvrelay_kernels import reference, tiles, triton_ops
from kvrelay_kernels.batch import BatchLayout, Launches, Span, pack_step
from kvrelay_kernels.tiles import LONG_TILE_ROWS, SHORT_TILE_ROWS, WHOLE
from tests.support.engines import Pair
from tests.support.kernels import on_device, random_kv, random_tree
from tests.support.models import prompt


def all_tiles(batch):
    """Each real tile's record, range and number of rows."""
    for records, ranges, rows in (
        (batch.short_tiles, batch.short_ranges, SHORT_TILE_ROWS),
        (batch.long_tiles, batch.long_ranges, LONG_TILE_ROWS),
    ):
        for record, key_range in zip(records.tolist(), ranges.tolist(), strict=True):
            if record[1]:
                yield *record, *key_range, rows


def keys_read(batch):
    return sum(end - begin for *_, begin, end, _, _ in all_tiles(batch))


def behind_prefixes(groups, size, prefix=4096, new=1):
    """Interleaved groups of sequences, each of which has only its new tokens to itself."""
    pages, own = prefix // 16, -(-new // 16)
    return [
        Span([0] * new, prefix, [*range(first, first + pages), *range(mine, mine + own)])
        for index in range(groups * size)
        for first, mine in [(index % groups * pages, groups * pages + index * own)]
    ]


@pytest.mark.parametrize("seed", range(40))
def test_each_row_sees_each_of_its_keys_once_and_fills_each_of_its_partials(seed):
    rng = random.Random(seed)
    page_size, group, kv_heads = (
        rng.choice([5, 16, 64]),
        rng.choice([1, 3, 4, 20]),
        rng.choice([1, 8]),
    )
    spans = random_tree(rng, page_size, rng.randint(1, 24), rng.choice([300, 1500]) // page_size)
    owners = [(span, span.start + at) for span in spans for at in range(len(span.tokens))]
    layout = BatchLayout.for_any_step(len(owners) + 3, len(spans), group, kv_heads)
    packed, layout = pack_step(spans, page_size, group, rng.choice([None, layout]), kv_heads)
    batch = layout.view(torch.from_numpy(packed), layout.launches(packed))
    members, pages, starts = (
        each.tolist() for each in (batch.members, batch.pages, batch.partial_starts)
    )

    parts = {(token, head): [] for token in range(len(owners)) for head in range(group)}
    for query_start, query_len, kv_len, page_start, first_row, *key_range, rows in all_tiles(batch):
        begin, end, partial = key_range
        for row in range(first_row, min(first_row + rows, query_len * group)):
            at = query_start + row // group
            token = members[~at] if at < 0 else at
            seen = max(begin, min(end, kv_len - query_len + row // group + 1))
            parts[token, row % group].append((partial, begin, seen))
            used = -(-seen // page_size)
            assert pages[page_start : page_start + used] == owners[token][0].pages[:used]

    for (token, _), found in parts.items():
        partials, begins, ends = zip(*sorted(found), strict=True)
        assert list(partials) == (list(range(starts[token + 1] - starts[token])) or [WHOLE])
        ranges = [(begin, end) for begin, end in zip(begins, ends, strict=True) if begin < end]
        assert [begin for begin, _ in ranges] == [0] + [end for _, end in ranges[:-1]]
        assert ranges[-1][1] == owners[token][1] + 1
    assert set(starts[len(owners) :]) == {starts[-1]}
    assert starts[-1] <= batch.max_partials


@pytest.mark.parametrize(("groups", "size"), [(1, 32), (8, 16), (25, 5), (64, 2)])
def test_a_graph_reads_each_groups_prefix_once(groups, size):
    layout = BatchLayout.for_any_step(groups * size, groups * size, 4)
    batch = on_device(behind_prefixes(groups, size), 16, 4, "cpu", layout)
    assert keys_read(batch) == groups * (4096 + size)


@pytest.mark.parametrize(("new", "reads"), [(4, 4), (8, 8), (20, 20), (40, 40), (64, 64)])
def test_tails_and_drafts_read_their_prefix_once_for_each_full_tile_of_rows(new, reads):
    batch = on_device(behind_prefixes(1, 32, new=new), 16, 4, "cpu")
    assert keys_read(batch) // 4096 == reads == 32 * new * 4 // LONG_TILE_ROWS


def test_a_prefix_within_a_prefix_is_read_once_too():
    spans = [
        span._replace(start=span.start + 1024, pages=[*range(5000, 5064), *span.pages])
        for span in behind_prefixes(4, 8, prefix=2048)
    ]
    assert keys_read(on_device(spans, 16, 4, "cpu")) == 1024 + 4 * 2048 + 32


def test_a_staircase_of_prefixes_is_shared_within_a_graphs_room():
    spans = [Span([0], 512 * step, [*range(32 * step), 9000 + step]) for step in range(1, 65)]
    batch = on_device(spans, 16, 4, "cpu", BatchLayout.for_any_step(64, 64, 4))
    assert keys_read(batch) < sum(span.start for span in spans) / 2


def test_a_layout_with_no_spare_room_gets_a_plain_step_or_an_error():
    spans = behind_prefixes(1, 8)
    assert keys_read(on_device(spans, 16, 4, "cpu", BatchLayout(8, 8, 0))) == 8 * 4097
    with pytest.raises(ValueError, match="overflow"):
        pack_step(spans, 16, 4, BatchLayout(8, 7, 0))


def test_a_full_batch_that_shares_nothing_needs_one_launch():
    packed, layout = pack_step(
        behind_prefixes(128, 1), 16, 4, BatchLayout.for_any_step(128, 256, 4)
    )
    assert layout.launches(packed) == Launches.SHORT_TILES
    assert len(list(all_tiles(layout.view(torch.from_numpy(packed))))) == 128


@pytest.mark.parametrize(
    ("spans", "has_merge", "has_long_tiles"),
    [
        (behind_prefixes(8, 1, prefix=160), False, False),
        (behind_prefixes(8, 1), True, False),
        (behind_prefixes(4, 2), True, False),
        (behind_prefixes(1, 8), True, True),
    ],
)
def test_a_step_replays_the_graph_with_only_the_kernels_it_needs(spans, has_merge, has_long_tiles):
    layouts = [BatchLayout.for_any_step(8, 8, 4)]
    graphs = StepGraphs(lambda batch: batch, lambda run: run, layouts, 4096, torch.device("cpu"))
    graph = graphs.find(8)
    packed, _ = pack_step(spans, 16, 4, graph.layout)
    graphs.packed[: len(packed)] = torch.from_numpy(packed)
    batch = graph.replay_for(packed)
    assert (batch.max_partials > 0, len(batch.long_tiles) > 0) == (has_merge, has_long_tiles)
    assert list(all_tiles(batch)) == list(all_tiles(graph.replay()))


def test_splits_go_to_the_sequence_that_has_the_work():
    spans = [Span([0], 64_000, range(4001))] + [Span([0], 500, range(32))] * 100
    spans = [
        span._replace(pages=[at * 5000 + p for p in span.pages]) for at, span in enumerate(spans)
    ]
    batch = on_device(spans, 16, 4, "cpu")
    counts = Counter(query_start for query_start, *_ in all_tiles(batch))
    assert counts.pop(0) > 30
    assert set(counts.values()) == {1}


@pytest.fixture
def small_thresholds(monkeypatch):
    """The interpreter is too slow for prefixes that are worth sharing on a GPU."""
    for module in ("tiles", "batch"):
        monkeypatch.setattr(f"kvrelay_kernels.{module}.MIN_SHARED_KEYS", 16)
    monkeypatch.setattr(tiles, "MIN_SAVED_KEYS", 16)
    for kind in ("SHORT", "LONG"):
        monkeypatch.setattr(tiles, kind, getattr(tiles, kind)._replace(min_split_keys=70))


@pytest.mark.parametrize(
    ("page_size", "group", "window"), [(16, 4, None), (64, 3, None), (5, 7, 100), (128, 1, 20)]
)
def test_kernels_match_the_twin_on_a_tree(target, small_thresholds, page_size, group, window):
    spans = random_tree(random.Random(page_size + 1), page_size, 6, 140 // page_size, (1, 1, 2, 9))
    tokens = sum(len(span.tokens) for span in spans)
    layout = BatchLayout.for_any_step(tokens + 1, len(spans), group, kv_heads=64)
    batch = on_device(spans, page_size, group, target.device, layout, kv_heads=64)
    assert any(query_start < 0 for query_start, *_ in all_tiles(batch))
    queries = target.randn(tokens + 1, group, 24)
    kv = random_kv(target, spans, page_size, 1, 24)
    target.assert_close(
        triton_ops.paged_attention(queries, kv, batch, window)[:tokens],
        reference.paged_attention(queries, kv, batch, window)[:tokens],
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("page_size", [16, 64, 256])
def test_kernels_match_the_twin_on_large_trees(dtype, page_size):
    rng = random.Random(0)
    compute = torch.float32 if dtype == torch.float32 else torch.bfloat16
    for window in (None, None, None, 700) * 3:
        spans = random_tree(
            rng, page_size, rng.randint(1, 64), 2048 // page_size, (1, 1, 4, 9, 300)
        )
        batch = on_device(spans, page_size, 4, "cuda")
        pages = 1 + max(max(span.pages) for span in spans)
        kv = torch.randn(2, pages, page_size, 8, 128, device="cuda").to(dtype)
        queries = 3 * torch.randn(len(batch.tokens), 32, 128, device="cuda").to(compute)
        ours = triton_ops.paged_attention(queries, kv, batch, window).float()
        exact = reference.paged_attention(queries.float(), kv, batch, window)
        errors = (ours - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))
        assert errors.max() < (1e-4 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"kernels": "triton"}, marks=pytest.mark.interpreter, id="interpreter"),
        pytest.param({"device": "cuda"}, marks=pytest.mark.gpu, id="gpu"),
    ],
)
def test_served_requests_share_their_prefix_and_get_transformers_tokens(
    llama, small_thresholds, options, monkeypatch
):
    steps = []

    def spy(*arguments, **options):
        packed, layout = pack_step(*arguments, **options)
        steps.append(layout.view(torch.from_numpy(packed)))
        return packed, layout

    pair = Pair(llama.folder, page_size=16, **options)
    monkeypatch.setattr("kvrelay.engine.runner.pack_step", spy)
    prompts = [prompt(16) + prompt(1, seed) for seed in (1, 2)]
    ids = [pair.submit(each, 3) for each in prompts]
    pair.settle()
    assert [pair.tokens(id) for id in ids] == [llama.greedy(each, 3) for each in prompts]
    shared = {(tile[1], *tile[5:7]) for step in steps for tile in all_tiles(step) if tile[0] < 0}
    assert (2, 0, 16) in shared

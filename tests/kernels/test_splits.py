"""Splits against a simulated GPU, which gives each program in turn to the SM that is free first."""

import heapq
import random

import pytest
import torch

from kvrelay_kernels.batch import BatchLayout, Span, pack_step

KV_HEADS = 8


def plan(lengths, sms, layout=None):
    spans = [
        Span([0] * new, cached, range(1000 * index, 1000 * index + (cached + new + 63) // 64))
        for index, (cached, new) in enumerate(lengths)
    ]
    packed, layout = pack_step(spans, 64, 4, layout, KV_HEADS, sms)
    return layout.view(torch.from_numpy(packed))


def balance(ranges, sms):
    loads = [0] * sms
    for begin, end, _ in ranges.repeat_interleave(KV_HEADS, dim=0).tolist():
        heapq.heapreplace(loads, loads[0] + end - begin)
    return sum(loads) / (sms * max(loads))


@pytest.mark.parametrize("sms", [58, 108, 132, 148])
def test_a_follow_up_on_a_long_context_keeps_the_sms_busy(sms):
    for new in range(32, 1200, 64):
        assert balance(plan([(32768, new)], sms).long_ranges, sms) > 0.78, new


def test_the_same_step_is_split_only_on_a_gpu_where_it_overflows_a_wave():
    assert len(plan([(32768, 17 * 32)], sms=136).long_tiles) == 17
    assert len(plan([(32768, 17 * 32)], sms=132).long_tiles) == 17 * 4


@pytest.mark.parametrize("tokens", [1024, 2048, 4096])
def test_a_whole_prompt_that_fills_the_gpu_needs_no_merge(tokens):
    assert plan([(0, tokens)], sms=132).max_partials == 0


@pytest.mark.parametrize("sms", [20, 132, 188])
def test_a_graph_has_room_for_the_best_splits(sms):
    rng = random.Random(sms)
    for _ in range(20):
        lengths = [
            (rng.randrange(40_000), rng.choice([1, 1, 5, 90])) for _ in range(rng.randint(1, 5))
        ]
        room = BatchLayout.for_any_step(sum(new for _, new in lengths), 5, 4, KV_HEADS, sms)
        assert torch.equal(
            plan(lengths, sms, room).partial_starts, plan(lengths, sms).partial_starts
        )

import random
from queue import SimpleQueue

import pytest
import torch

from kvrelay.protocol.messages import (
    Ack,
    Cancel,
    Computing,
    EndFetch,
    Fetch,
    FetchFailed,
    Pages,
    PeerGone,
)
from kvrelay.transfer import flow_control
from kvrelay.transfer.copier import Copier
from tests.support.engines import GATEWAY, TIMEOUT, Pair
from tests.support.models import prompt

PROMPT = prompt(100)


@pytest.fixture
def pair(llama):
    return Pair(llama.folder, max_step_tokens=32)


def pages_sent(pair, sender="prefill"):
    return [(each.first_page, each.count) for each in pair.messages(Pages, sender)]


def count_computed(engine):
    counts, run = [], engine.runner.run
    engine.runner.run = lambda spans, *more: (
        counts.extend(len(span.tokens) for span in spans),
        run(spans, *more),
    )[1]
    return counts


def test_each_chunks_pages_land_before_the_next_chunk_is_computed(pair, llama):
    id = pair.submit(PROMPT, 4, hand_off=True)
    for chunks in (1, 2):
        pair.turn()
        pair.deliver()
        assert pair.prefill.scheduler.running[0].num_computed == 32 * chunks
        assert pair.decode.scheduler.running[0].num_computed == 32 * chunks
    pair.settle()
    assert pair.tokens(id) == llama.greedy(PROMPT, 4)
    assert pages_sent(pair) == [(0, 2), (2, 2), (4, 2)]
    assert pair.report(id).cached_tokens == 0
    pair.assert_at_rest()


def test_only_missing_pages_travel_and_a_conversations_reply_is_not_recomputed(pair, llama):
    first = pair.generate(PROMPT[:40], 30, hand_off=True)
    pair.sent.clear()
    computed = count_computed(pair.prefill)
    longer = PROMPT[:40] + pair.tokens(first) + prompt(40, seed=1)
    second = pair.generate(longer, 4, hand_off=True)

    assert pair.tokens(second) == llama.greedy(longer, 4)
    assert pages_sent(pair, "decode") == [(2, 2)]  # the reply's pages, which prefill never had
    assert pages_sent(pair) == [(4, 2)]
    assert sum(computed) == 32
    assert (pair.report(second).cached_tokens, pair.report(second).transferred_tokens) == (64, 32)
    pair.assert_at_rest()


def test_pages_that_only_prefill_still_has_are_a_hit(llama):
    pair = Pair(llama.folder, max_total_tokens=128, prefill_options={"max_total_tokens": 1024})
    pair.generate(PROMPT, 1, hand_off=True)
    pair.generate(prompt(120), 1, hand_off=True)
    computed = count_computed(pair.prefill)
    again = pair.generate(PROMPT, 4, hand_off=True)
    assert pair.tokens(again) == llama.greedy(PROMPT, 4)
    assert (pair.report(again).cached_tokens, pair.report(again).transferred_tokens) == (96, 96)
    assert not computed


@pytest.mark.parametrize(("length", "transferred"), [(40, 0), (41, 32)])
def test_a_short_remainder_is_computed_locally(llama, length, transferred):
    pair = Pair(llama.folder, local_prefill_tokens=40)
    id = pair.generate(prompt(length), 1, hand_off=True)
    assert pair.report(id).transferred_tokens == transferred


def test_late_frames_of_a_cancelled_request_land_nowhere(llama):
    pair = Pair(llama.folder, max_total_tokens=112)
    pair.holds = lambda sender, message: isinstance(message, Pages)
    cancelled = pair.generate(PROMPT, 4, hand_off=True)
    assert pair.held
    pair.decode.handle(GATEWAY, Cancel(cancelled))

    other = prompt(90)
    id = pair.submit(other, 12)
    pair.turn()
    pair.release()
    pair.settle()
    assert pair.tokens(id) == llama.greedy(other, 12)
    assert not pair.updates[cancelled]
    pair.assert_at_rest()


@pytest.mark.parametrize("turns", range(7))
@pytest.mark.parametrize("ending", ["cancel", "gateway gone"])
def test_a_cancel_at_any_moment_reaches_both_workers(pair, llama, turns, ending):
    id = pair.submit(PROMPT, 50, hand_off=True)
    for _ in range(turns):
        pair.turn()
    pair.decode.handle(GATEWAY, Cancel(id) if ending == "cancel" else PeerGone())
    pair.deliver()
    pair.assert_at_rest()
    assert pair.tokens(pair.generate(PROMPT, 4, hand_off=True)) == llama.greedy(PROMPT, 4)


@pytest.mark.parametrize("fault", ["silent", "gone", "lost frame", "short frame"])
def test_a_failed_fetch_is_a_cache_miss_that_keeps_what_arrived(pair, llama, fault):
    id = pair.submit(PROMPT, 4, hand_off=True)
    pair.turn()
    pair.deliver()
    pair.holds = lambda sender, message: sender == "prefill"
    pair.settle()
    frames = [parcel for parcel in pair.held if isinstance(parcel[2], Pages)]
    computed = count_computed(pair.decode)
    if fault == "silent":
        pair.now += TIMEOUT + 1
    elif fault == "gone":
        pair.decode.handle("prefill", PeerGone())
    elif fault == "lost frame":
        pair.decode.handle("prefill", *frames[1][2:])
    else:
        pair.decode.handle("prefill", frames[0][2], frames[0][3][:-4])
    pair.settle()
    assert pair.tokens(id) == llama.greedy(PROMPT, 4)
    assert sum(computed) == 100 - 32 + 3
    pair.assert_at_rest()


def test_a_busy_prefill_worker_is_waited_for(llama):
    pair = Pair(llama.folder, max_step_tokens=16, prefill_options={"max_running_requests": 1})
    batch = [pair.submit(prompt(100, seed), 1, hand_off=True) for seed in range(3)]
    while pair.turn():
        pair.now += TIMEOUT / 3
    assert pair.now > 5 * TIMEOUT
    assert pair.messages(Computing)
    assert [pair.report(id).transferred_tokens for id in batch] == [96] * 3


def test_a_silent_receiver_gets_one_window_and_then_loses_its_pins(llama, monkeypatch):
    monkeypatch.setattr(flow_control, "FRAME_BYTES", 1)
    pair = Pair(llama.folder, max_step_tokens=16)
    pair.holds = lambda sender, message: isinstance(message, Ack | EndFetch)
    pair.generate(PROMPT, 1, hand_off=True)
    assert pages_sent(pair) == [(0, 1), (1, 1)]
    assert pair.prefill.cache.counts().pinned == 6

    pair.now += TIMEOUT + 1
    pair.settle()
    pair.assert_at_rest()


def test_a_receiver_that_falls_silent_in_the_middle_of_a_prompt_harms_no_other(pair, llama):
    pair.submit(PROMPT, 4, hand_off=True)
    pair.holds = lambda sender, message: isinstance(message, Ack)
    pair.turn()
    pair.deliver()
    assert pair.prefill.scheduler.running[0].gap

    pair.now += TIMEOUT + 1
    pair.prefill.step(pair.now)
    assert pair.prefill.is_idle
    pair.release()
    other = pair.generate(prompt(90), 4, hand_off=True)
    assert pair.tokens(other) == llama.greedy(prompt(90), 4)
    assert pair.report(other).transferred_tokens == 80
    pair.assert_at_rest()


@pytest.mark.parametrize(
    ("prefill_options", "reason"),
    [
        ({"page_size": 8}, "page_size 8 against 16"),
        ({"dtype": "float16"}, "dtype float16 against float32"),
        ({"load_format": "dummy"}, "weights"),
        ({"max_total_tokens": 32}, "96 tokens"),
    ],
)
def test_a_prefill_worker_that_cannot_help_says_why(llama, prefill_options, reason):
    pair = Pair(llama.folder, prefill_options=prefill_options)
    id = pair.generate(PROMPT, 4, hand_off=True)
    assert reason in pair.messages(FetchFailed)[0].reason
    assert pair.tokens(id) == llama.greedy(PROMPT, 4)


def test_a_plain_fetch_of_unknown_pages_fails_at_once(pair):
    pair.decode.handle("prefill", Fetch(0, pair.decode.runner.fingerprint, [b"unknown"], 0))
    assert pair.messages(FetchFailed) == [FetchFailed(0, "it no longer has the pages")]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_frames_keep_their_bytes_and_their_order(device):
    copier, arrived = Copier(torch.device(device)), SimpleQueue()
    frames = [torch.randn(n, 1000, device=device).bfloat16() for n in (500, 1, 30)]
    for frame in frames:
        copier.to_frame(frame, lambda data: copier.to_device(data, arrived.put))
    for frame in frames:
        assert torch.equal(arrived.get(timeout=30).view(torch.bfloat16), frame.flatten())
    copier.close()


@pytest.mark.parametrize("seed", range(12))
def test_random_traffic_on_tiny_pools_never_deadlocks_leaks_or_changes_a_token(
    llama, seed, monkeypatch
):
    monkeypatch.setattr(flow_control, "FRAME_BYTES", 1)
    rng = random.Random(seed)
    pair = Pair(
        llama.folder,
        overlap_scheduling=seed % 2,
        page_size=4,
        max_step_tokens=rng.choice([5, 16]),
        max_total_tokens=rng.choice([64, 100]),
        local_prefill_tokens=rng.choice([0, 8]),
        prefill_options={"max_total_tokens": rng.choice([48, 64])},
    )
    prompts = {}
    for _ in range(25):
        tokens = prompt(40, rng.randrange(3))[: rng.choice([3, 17, 40])] + prompt(
            rng.choice([1, 9])
        )
        prompts[pair.submit(tokens, 12, hand_off=rng.random() < 0.8)] = tokens
        for _ in range(rng.randrange(6)):
            slow = rng.choice(["prefill", "decode", None])
            pair.holds = lambda sender, message, slow=slow: sender == slow
            pair.turn()
            pair.turn()
            pair.release()
        if rng.random() < 0.25:
            pair.decode.handle(GATEWAY, Cancel(cancelled := rng.choice(list(prompts))))
            del prompts[cancelled]
    pair.settle()
    assert {id: pair.tokens(id) for id in prompts} == {
        id: llama.greedy(tokens, 12) for id, tokens in prompts.items()
    }
    pair.assert_at_rest()

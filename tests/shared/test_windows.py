"""Sliding layers hold, and hand off, only their window, and prefixes are still reused."""

import random
from array import array

import pytest
import transformers

from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.sequence import Sequence
from kvrelay.kvcache.groups import CacheGroup
from kvrelay.kvcache.radix import RadixCache
from kvrelay.kvcache.windows import NULL_PAGE, WindowCache
from kvrelay.models.gemma4 import Gemma4ForCausalLM
from kvrelay.protocol.messages import Flush, Holder, Pages, PeerGone
from tests.support.engines import GATEWAY, Pair
from tests.support.models import prompt

SMALL = {"page_size": 4, "max_step_tokens": 16}
WINDOW_PAGES = 5  # of the tiny models' 19 tokens


@pytest.fixture
def model(tiny):
    return tiny("gemma4-moe")


class Growing(Sequence):
    is_growing = True

    @property
    def reusable_names(self):
        return self.names[: (self.num_committed - 1) // self.page_size]


def scheduler_for(group, pages, page_size, step_tokens, **host):
    window_pages = group.pool_pages(pages, page_size, step_tokens)
    windows = WindowCache(group, window_pages, page_size, step_tokens, **host)
    hooks = {"on_admit": lambda _: None, "on_preempt": lambda _: None}
    return Scheduler(
        RadixCache(pages), step_tokens=step_tokens, max_running=8, sparse=windows, **hooks
    )


class Store:
    """For each slot of a page, it holds the tokens up to there, as KV would stand for them."""

    def __init__(self):
        self.pool, self.slots = {}, {}

    def save(self, pages, slots):
        self.slots.update((slot, dict(self.pool[x])) for x, slot in zip(pages, slots, strict=True))

    def load(self, slots, pages):
        self.pool.update((x, dict(self.slots[slot])) for x, slot in zip(pages, slots, strict=True))


@pytest.mark.parametrize("seed", range(40))
def test_every_token_reads_its_own_window_and_no_page_is_lost(seed):
    rng, store = random.Random(seed), Store()
    window, size, step = rng.choice([1, 5, 16, 23]), rng.choice([1, 4, 7]), rng.choice([3, 8, 30])
    group = CacheGroup((0,), 1, 1, window)
    scheduler = scheduler_for(group, 130 // size, size, step, host=store, num_slots=seed % 3 * 6)
    stems, ends = [rng.choices(range(9), k=60) for _ in range(3)], {}
    for _ in range(25):
        tokens = rng.choice(stems)[: rng.randint(1, 60)] + rng.choices(
            range(9), k=rng.randint(0, 9)
        )
        scheduler.add(sequence := Growing(b"", tokens, size))
        ends[sequence] = len(tokens) + rng.randint(1, 40)

    for _ in range(20_000):
        if not (chunks := scheduler.plan()):
            break
        spare = step - sum(end - start for _, start, end in chunks)
        for at, (sequence, _, end) in enumerate(chunks):
            if not sequence.gap - (end - sequence.num_computed):  # it drafts, with what is left
                added = scheduler.extend(
                    sequence, rng.choices(range(2), k=rng.randint(0, min(spare, 9)))
                )
                chunks[at], spare = chunks[at]._replace(end=end + added), spare - added
        for (sequence, start, end), pages in zip(chunks, scheduler.reserve(chunks), strict=True):
            for at in range(max(0, start - window + 1), end):
                assert pages[at // size] != NULL_PAGE
                page = store.pool.setdefault(pages[at // size], {})
                if at >= start:
                    page[at % size] = sequence.tokens[: at + 1]
                assert page[at % size] == sequence.tokens[: at + 1]
        for sequence, _, end in chunks:
            scheduler.advance(sequence, end)
        for sequence in [each for each, _, _ in chunks if not each.gap]:
            kept = rng.randint(sequence.num_committed, len(sequence.tokens))
            sequence.tokens[kept:] = array("i", [2])
            sequence.num_computed, sequence.num_committed = kept, kept + 1
            if kept >= ends[sequence]:
                scheduler.remove(sequence)
    assert (len(scheduler), scheduler.windows.num_pinned) == (0, 0)


def test_at_32k_tokens_gemma_4_holds_less_than_a_quarter():
    hf = transformers.Gemma4TextConfig(
        num_attention_heads=16,
        num_key_value_heads=8,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        sliding_window=1024,
    )
    full, sliding = Gemma4ForCausalLM.describe(hf).cache_groups
    scheduler, most = scheduler_for(sliding, 512, 64, 2048), 0
    scheduler.add(sequence := Sequence(b"", range(2**15), 64))
    while chunks := scheduler.plan():
        scheduler.reserve(chunks)
        most = max(most, scheduler.windows.num_pinned)
        scheduler.advance(sequence, chunks[0].end)
    held = 512 * full.elements_per_token + most * sliding.elements_per_token
    assert held < 512 * (full.elements_per_token + sliding.elements_per_token) / 4


def test_only_the_last_window_is_handed_off(model):
    pair, tokens = Pair(model.folder, **SMALL), prompt(201)
    assert pair.tokens(pair.generate(tokens, 5, hand_off=True)) == model.greedy(tokens, 5)
    frames = pair.messages(Pages)
    assert [sum(x.count for x in frames if x.group == group) for group in (0, 1)] == [
        50,
        WINDOW_PAGES,
    ]

    # The next turn goes on from there, and prefill fetches the reply's window back.
    turn = tokens + model.greedy(tokens, 5) + prompt(30)
    id = pair.generate(turn, 5, hand_off=True)
    assert (pair.tokens(id), pair.report(id).cached_tokens) == (model.greedy(turn, 5), 204)
    pair.assert_at_rest()


def test_windows_where_prompts_end_or_branch_outlast_those_that_slid_by(model):
    pair, system = Pair(model.folder, max_total_tokens=4096, **SMALL), prompt(100)

    def cached(tokens):
        id = pair.generate(tokens, 3)
        assert pair.tokens(id) == model.greedy(tokens, 3)
        return pair.report(id).cached_tokens

    first, second, third = ([*system, *prompt(700, seed)] for seed in range(3))
    # The first is longer than the window's pool, so only the second finds where prompts branch.
    assert [cached(each) for each in (first, second, third)] == [0, 0, 100]
    assert cached([*first[:-6], *prompt(20)]) == 792
    pair.decode.handle(GATEWAY, Flush())
    assert cached(third) == 0


def test_kept_windows_wait_in_host_memory(model):
    pair = Pair(model.folder, max_total_tokens=128, host_cache_gb=0.01, **SMALL)
    for seed in (*range(8), 0):
        id = pair.generate(prompt(101, seed), 3)
    assert (pair.tokens(id), pair.report(id).hit_tokens) == (
        model.greedy(prompt(101), 3),
        {"host": 100},
    )


def test_a_holder_sends_as_far_as_it_has_a_window(model):
    pair, stem = Pair(model.folder, **SMALL), prompt(61)
    pair.generate(stem, 1, hand_off=True)
    pair.decode.handle(GATEWAY, Flush())
    longer = stem + prompt(40)
    id = pair.generate(longer, 4, holder=Holder("prefill", 20))
    assert (pair.tokens(id), pair.report(id).cached_tokens) == (model.greedy(longer, 4), 60)
    pair.assert_at_rest()


@pytest.mark.parametrize("frames", [0, 2])
def test_a_hand_off_that_ends_before_or_within_the_window_costs_only_time(model, frames):
    pair, tokens = Pair(model.folder, **SMALL), prompt(90)
    pair.generate(tokens[:30], 1)
    pair.prefill.sender._frame_pages = 1
    pair.holds = lambda _, x: (
        isinstance(x, Pages) and x.group and x.first_page >= 22 - WINDOW_PAGES + frames
    )
    id = pair.generate(tokens, 4, hand_off=True)
    assert pair.held
    pair.decode.handle("prefill", PeerGone())
    pair.settle()
    assert pair.tokens(id) == model.greedy(tokens, 4)
    pair.assert_at_rest()


@pytest.mark.parametrize("drafter", ["ngram", "gemma3"])
def test_many_at_once_in_a_small_pool_with_drafts(tiny, model, drafter):
    decode = {"speculative": drafter if drafter == "ngram" else tiny(drafter).folder}
    pair = Pair(model.folder, True, decode=decode, max_total_tokens=256, **SMALL)
    prompts = [prompt(7, seed % 3) * (2 + seed) for seed in range(10)]
    ids = [pair.submit(each, 25, hand_off=len(each) % 2) for each in prompts]
    pair.settle()
    assert [pair.tokens(id) for id in ids] == [model.greedy(each, 25) for each in prompts]
    pair.assert_at_rest()

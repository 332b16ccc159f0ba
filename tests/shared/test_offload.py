"""The tier of host memory."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.engine import host_memory
from kvrelay.kvcache.hashing import count_held, page_hashes, token_array
from kvrelay.kvcache.manager import CacheManager
from kvrelay.kvcache.offload import OffloadingCache
from kvrelay.protocol.messages import FetchFailed, Holder
from tests.support.engines import Pair
from tests.support.models import prompt

GIB_OF_A_PAGE = 8192 / 2**30


class Store:
    """A page's content is its name."""

    def __init__(self):
        self.pool, self.slots = {}, {}

    def save(self, pages, slots):
        self.slots.update(zip(slots, map(self.pool.get, pages), strict=True))

    def load(self, slots, pages):
        self.pool.update(zip(pages, map(self.slots.get, slots), strict=True))


@settings(max_examples=300)
@given(
    num_slots=st.integers(0, 12),
    uses=st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=6), st.booleans()), max_size=30),
)
def test_both_tiers_hold_the_right_content_every_parent_and_what_they_report(num_slots, uses):
    store, reported, paths = Store(), set(), []
    cache = OffloadingCache(6, num_slots, store)
    for path, restores in uses:
        paths.append(names := page_hashes(b"", token_array(path), 1))
        if restores:
            lease, _ = CacheManager(cache).allocate(names, len(names), 0)
            assert lease.num_published == count_held(names, reported)  # no hit evicts itself
        else:
            lease = cache.acquire(names)
            cache.grow(lease, len(names) - len(lease.pages))
        known = lease.num_published
        store.pool.update(zip(lease.pages[known:], names[known:], strict=True))
        cache.publish(lease, names)
        assert [store.pool[page] for page in lease.pages] == names
        cache.release(lease)

        if changes := cache.take_changes():
            reported = reported - set(changes.evicted) | set(changes.stored)
        assert sorted(cache.cached_names()) == sorted(reported)
        assert cache.num_spilled <= num_slots
        for each in paths:
            assert set(each[: count_held(each, reported)]) == reported.intersection(each)
            spilled = each[cache.match(each) : count_held(each, reported)]
            assert [store.slots[slot] for slot in cache.slots(spilled)] == spilled


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_random_traffic_through_small_tiers_changes_no_token(llama, device, monkeypatch):
    monkeypatch.setattr(host_memory, "BATCH_BYTES", 2 * 8192)
    options = {"device": device, "dtype": "float32", "max_total_tokens": 128}
    pair, rng = Pair(llama.folder, host_cache_gb=14 * GIB_OF_A_PAGE, **options), random.Random(0)
    prompts = {}
    for _ in range(40):
        tokens = prompt(100, rng.randrange(4))[: rng.choice([40, 70, 100])]
        prompts[pair.submit(tokens, 6, hand_off=rng.random() < 0.5)] = tokens
        for _ in range(rng.randrange(12)):
            pair.turn()
    pair.settle()
    for id, tokens in prompts.items():
        assert pair.tokens(id) == llama.greedy(tokens, 6)
    assert sum("host" in pair.report(id).hit_tokens for id in prompts) > 5
    pair.assert_at_rest()


@pytest.mark.parametrize(("host_pages", "fetched"), [(0, 16), (3, 64), (20, 96)])
def test_a_holder_sends_what_it_has_left_in_either_tier(llama, host_pages, fetched):
    holder = {"max_total_tokens": 112, "host_cache_gb": host_pages * GIB_OF_A_PAGE}
    pair = Pair(llama.folder, max_total_tokens=112, prefill_options=holder)
    for seed in range(2):
        pair.generate(prompt(100, seed), 1, hand_off=True)
    id = pair.generate(prompt(100, 0), 4, holder=Holder("prefill", 6))
    assert pair.tokens(id) == llama.greedy(prompt(100, 0), 4)
    assert pair.report(id).hit_tokens == {"peer": fetched}
    assert len(pair.messages(FetchFailed)) == (fetched < 96)
    pair.assert_at_rest()

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvrelay.kvcache.hashing import count_held, page_hashes, root_hash, token_array
from kvrelay.kvcache.radix import RadixCache
from kvrelay.protocol.messages import Fingerprint

POOL = 12
# Few distinct pages, so that paths share prefixes and branch.
paths = st.lists(st.integers(0, 2), min_size=1, max_size=7)


def names_of(path):
    return page_hashes(b"root", token_array(path), 1)


def fill(cache, path):
    names = names_of(path)
    lease = cache.acquire(names)
    cache.grow(lease, len(names) - len(lease.pages))
    cache.publish(lease, names)
    cache.release(lease)


def test_a_run_of_pages_is_given_out_again_in_its_order():
    cache = RadixCache(POOL)
    for is_published in (False, True, False):
        cache.grow(lease := cache.acquire([]), POOL)
        assert list(lease.pages) == list(range(POOL))
        cache.publish(lease, names_of([1] * POOL * is_published))
        cache.release(lease)


class CacheMachine(RuleBasedStateMachine):
    """Pretends to write each page, so that a page shared or reused wrongly shows in its content."""

    def __init__(self):
        super().__init__()
        self.cache = RadixCache(POOL)
        self.leases = []
        self.content = {}
        self.mirror = set()
        self.page_of = {}

    @rule(path=paths)
    def start(self, path):
        names = names_of(path)
        expected = count_held(names, self.cache.cached_pages())
        assert self.cache.match(names) == expected
        lease = self.cache.acquire(names)
        assert len(lease.pages) == expected
        if len(names) - expected > self.cache.num_available:
            self.cache.release(lease)
            return
        self.cache.grow(lease, len(names) - expected)
        self.content.update(zip(lease.pages[expected:], names[expected:], strict=True))
        self.leases.append((lease, names))

    @precondition(lambda self: self.leases)
    @rule(which=st.integers(0), count=st.integers(0, 7))
    def publish(self, which, count):
        lease, names = self.leases[which % len(self.leases)]
        self.cache.publish(lease, names[:count])
        assert self.cache.match(names) >= len(names[:count])

    @precondition(lambda self: self.leases)
    @rule(which=st.integers(0))
    def release(self, which):
        lease, _ = self.leases.pop(which % len(self.leases))
        self.cache.release(lease)
        self.cache.release(lease)  # an emptied lease frees nothing twice

    @invariant()
    def every_page_is_in_one_place(self):
        cached = self.cache.cached_pages()
        private = [page for lease, _ in self.leases for page in lease.pages[lease.num_published :]]
        assert sorted([*self.cache._free, *cached.values(), *private]) == list(range(POOL))
        counts = self.cache.counts()
        assert counts.pinned == len({page for lease, _ in self.leases for page in lease.pages})
        assert counts.free + counts.cached + counts.pinned == counts.total == POOL

    @invariant()
    def pages_hold_what_their_names_say_and_pinned_ones_stay(self):
        cached = self.cache.cached_pages()
        assert all(self.content[page] == name for name, page in cached.items())
        for lease, names in self.leases:
            assert [self.content[page] for page in lease.pages] == names
            assert all(name in cached for name in names[: lease.num_published])

    @invariant()
    def first_copies_stay_and_changes_keep_a_mirror_exact(self):
        cached = self.cache.cached_pages()
        assert all(self.page_of.get(name, page) == page for name, page in cached.items())
        self.page_of = cached
        if changes := self.cache.take_changes():
            self.mirror = self.mirror - set(changes.evicted) | set(changes.stored)
        assert self.mirror == set(cached)


TestCacheMachine = CacheMachine.TestCase
TestCacheMachine.settings = settings(max_examples=150, stateful_step_count=40)


@given(st.lists(paths, max_size=25))
def test_eviction_is_least_recently_used_deepest_first(history):
    cache, by_age = RadixCache(POOL), []
    for path in history:
        fill(cache, path)
        names = names_of(path)
        by_age = ([name for name in by_age if name not in names] + names[::-1])[-POOL:]
        assert set(cache.cached_pages()) == set(by_age)


def test_a_name_covers_the_whole_prefix_and_only_full_pages():
    first = page_hashes(b"root", token_array([1, 2, 3, 4, 5]), 2)
    other_start = page_hashes(b"root", token_array([9, 2, 3, 4]), 2)
    assert len(first) == 2
    assert not set(first) & set(other_start)
    assert page_hashes(first[0], token_array([3, 4]), 2) == first[1:]


def test_roots_differ_by_model_and_scope():
    model = Fingerprint("w", "float32", 16)
    roots = [
        root_hash(model, "ab", None),
        root_hash(model, "a", "b"),
        root_hash(model, None, "ab"),
        root_hash(Fingerprint("w", "float16", 16), "ab", None),
        root_hash(Fingerprint("x", "float32", 16), "ab", None),
    ]
    assert len(set(roots)) == len(roots)

"""Decides what each step runs. It knows pages and counters, and no model, device or socket.

Sequences are admitted in order, and whole: with pages for every token that they have. Ordering by
policy is the gateway's job. When a running sequence cannot grow, the tenant with the most pages has
its youngest preempted, which is recomputed later from whichever of its pages are still cached.
"""

from collections import Counter, deque
from collections.abc import Callable
from collections.abc import Sequence as Listed
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from kvrelay.engine.sequence import Sequence
from kvrelay.kvcache.hashing import common_length
from kvrelay.kvcache.manager import CacheManager
from kvrelay.kvcache.radix import RadixCache
from kvrelay.kvcache.sparse import SparseCache

S = TypeVar("S", bound=Sequence)


class Chunk(NamedTuple, Generic[S]):
    """A chunk is the tokens from `start` to `end` of a sequence."""

    sequence: S
    start: int
    end: int


class Scheduler(Generic[S]):
    def __init__(
        self,
        cache: RadixCache,
        *,
        step_tokens: int,
        max_running: int,
        on_admit: Callable[[S], None],
        on_preempt: Callable[[S], None],
        step_tiles: int = 1,
        sparse: SparseCache | None = None,
        may_admit: Callable[[S], bool] = lambda _: True,
    ) -> None:
        """A step runs at most `step_tokens` tokens, and begins at most `step_tiles` image tiles."""
        self.cache, self.manager = cache, CacheManager(cache, sparse)
        self.windows, self.states = self.manager.windows, self.manager.states
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # oldest first
        self._step_tokens, self._step_tiles = step_tokens, step_tiles
        self._max_running = max_running
        self._may_admit, self._on_admit = may_admit, on_admit
        self._on_preempt = on_preempt

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, sequence: S) -> None:
        """Queues a sequence, which must never outgrow the whole pool."""
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        """Ends a sequence. Its full pages stay cached."""
        if sequence.lease is None:
            self.waiting.remove(sequence)
            return
        self.advance(sequence, sequence.num_computed)
        self.manager.free(sequence.lease, sequence.names)
        sequence.lease, sequence.num_computed = None, 0
        self.running.remove(sequence)

    def plan(self) -> list[Chunk[S]]:
        """Returns the next step. The caller calls `reserve`, launches, and calls `advance`."""
        # Proposals have been settled since the last step, and it may have held pages for them.
        for sequence in list(self.running) if self.manager.sparse else ():
            if not sequence.is_fetching:
                self.advance(sequence, sequence.num_computed)
                self._go_back_to_state(sequence)
        self._grow_running()
        self._admit_waiting()
        runnable = [each for each in self.running if not each.is_fetching and each.gap]
        # Streams come before prompts, so that a long prompt never stalls them.
        runnable.sort(key=lambda sequence: (sequence.gap > 1, not sequence.is_streaming))
        chunks, budget, tile_budget = [], self._step_tokens, self._step_tiles
        shares: dict[str, int] | None = None  # of what the streams leave, by tenant
        for at, sequence in enumerate(runnable):
            if budget == 0:
                break
            if shares is None and sequence.gap > 1 and not sequence.is_streaming:
                shares = _divide(budget, runnable[at:])
            start = sequence.num_computed
            end = start + min(sequence.gap, shares[sequence.tenant] if shares else budget)
            if sequence.tiles:
                begun = [tile for tile in sequence.tiles_within(start, end) if tile.start >= start]
                if len(begun) > tile_budget:
                    end = begun[tile_budget].start
                tile_budget = max(0, tile_budget - len(begun))
            if start < end:
                chunks.append(Chunk(sequence, start, end))
                budget -= end - start
                if shares:
                    shares[sequence.tenant] -= end - start
        return chunks

    def extend(self, sequence: S, tokens: list[int]) -> int:
        """Appends as many of `tokens` as there are pages for without preempting. Returns that."""
        assert sequence.lease is not None
        room = self.manager.max_pages(sequence.lease) * sequence.page_size
        tokens = tokens[: room - len(sequence.tokens)]
        sequence.tokens.extend(tokens)
        self.manager.grow(sequence.lease, _pages_for(sequence))
        return len(tokens)

    def reserve(self, chunks: list[Chunk[S]]) -> list[Listed[int]]:
        """Takes the second cache group's pages for a step, and returns a table for each chunk.

        For a window, that is its pages. For a state, it is the slot to begin from, and then each
        position at which to store the state, followed by the slot for it.
        """
        tables: list[Listed[int]] = []
        for sequence, start, end in chunks:
            if self.windows and sequence.lease and (window := sequence.lease.window):
                self.windows.hold(window, 0, -(-end // sequence.page_size))
                tables.append(window.pages)
            if self.states and sequence.lease and (state := sequence.lease.state):
                self.states.plan(state, sequence.names, start, min(end, sequence.num_certain))
                tables.append([state.source, *chain.from_iterable(state.stores)])
        return tables

    def advance(self, sequence: S, num_computed: int) -> None:
        """Records KV whose write has been launched, and publishes the pages that it fills.

        There is no need to wait for the device: every use of the pool is queued on one stream.
        """
        assert sequence.lease is not None
        sequence.num_computed = num_computed
        full_pages = min(num_computed, sequence.num_committed) // sequence.page_size
        if self.states and (state := sequence.lease.state):
            self.states.advance(state, sequence.names)
            # The tokens after the state will be run again, and a shared page is never written.
            full_pages = min(full_pages, state.position // sequence.page_size)
        if full_pages > sequence.lease.num_published:
            self.manager.advance(sequence.lease, sequence.names[:full_pages])
        if self.windows and (window := sequence.lease.window):
            self.windows.publish(window, sequence.names, full_pages)
            # Tokens that are not committed may be taken back, and the one before run again.
            first = self.windows.first_page(min(num_computed, sequence.num_committed - 1))
            self.windows.hold(window, first, -(-num_computed // sequence.page_size))

    def _go_back_to_state(self, sequence: S) -> None:
        if not (sequence.gap and sequence.lease and (state := sequence.lease.state)):
            return
        if state.position <= sequence.num_computed:
            sequence.num_computed = state.position
        else:
            self.preempt(sequence)

    def _grow_running(self) -> None:
        for sequence in list(self.running):
            pages = _pages_for(sequence)
            while sequence.lease and len(sequence.lease.pages) < pages and sequence.gap:
                if pages <= self.manager.max_pages(sequence.lease):
                    self.manager.grow(sequence.lease, pages)
                else:
                    self.preempt(self._victim())

    def _victim(self) -> S:
        pages: Counter[str] = Counter()
        for sequence in self.running:
            pages[sequence.tenant] += _pages_for(sequence)
        return max(reversed(self.running), key=lambda sequence: pages[sequence.tenant])

    def preempt(self, sequence: S) -> None:
        sequence.preemptions += 1
        self._on_preempt(sequence)
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def _admit_waiting(self) -> None:
        if not self.waiting:
            return
        filling = [each for each in self.running if _has_unpublished_pages(each)]
        # A page is left for each growing sequence, or a newcomer would be preempted at once.
        spare = sum(each.is_growing for each in self.running)
        # A sequence that was preempted for another tenant's sake must not keep that tenant out.
        held_up: set[str] = set()
        for sequence in list(self.waiting):
            if len(self.running) == self._max_running:
                return
            if sequence.tenant in held_up or not self._may_admit(sequence):
                continue
            names = sequence.reusable_names
            cached = self.manager.match(names)
            ahead = (x for x in filling if cached < len(names) and _will_fill(x, names, cached))
            if any(not self.states or _arrange_snapshot(each, sequence) for each in ahead):
                continue  # its next page is on the way, and is computed only once
            if not self._admit(sequence, names, spare):
                if not sequence.preemptions:
                    return
                held_up.add(sequence.tenant)
                continue
            filling.append(sequence)
            spare += sequence.is_growing

    def _admit(self, sequence: S, names: list[bytes], spare: int) -> bool:
        if not (allocation := self.manager.allocate(names, _pages_for(sequence), spare)):
            return False
        lease, restored = allocation
        sequence.lease = lease
        if lease.state:
            lease.state.kept_ends |= sequence.branches
        sequence.num_computed = lease.num_published * sequence.page_size
        if sequence.cached_pages is None:
            sequence.cached_pages = lease.num_published
            sequence.hit_pages.update({"local": lease.num_published - restored, "host": restored})
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._on_admit(sequence)
        return True


def _divide(budget: int, prompts: list[S]) -> dict[str, int]:
    """Tenants get equal parts, and what one has no use for goes to the others."""
    wanted: Counter[str] = Counter()
    for sequence in prompts:
        wanted[sequence.tenant] += sequence.gap
    shares: dict[str, int] = {}
    for tenant, tokens in sorted(wanted.items(), key=lambda each: each[1]):
        shares[tenant] = min(tokens, -(-budget // (len(wanted) - len(shares))))
        budget -= shares[tenant]
    return shares


def _pages_for(sequence: Sequence) -> int:
    return -(-len(sequence.tokens) // sequence.page_size)


def _has_unpublished_pages(sequence: Sequence) -> bool:
    return sequence.lease is not None and sequence.lease.num_published < len(sequence.names)


def _will_fill(sequence: Sequence, names: list[bytes], page: int) -> bool:
    return sequence.names[page : page + 1] == [names[page]]


def _arrange_snapshot(running: Sequence, waiting: Sequence) -> bool:
    """Asks for one where the two part. Returns whether one is coming that is worth the wait."""
    assert running.lease and running.lease.state
    state, shared = running.lease.state, common_length(running.names, waiting.reusable_names)
    waiting.branches.add(shared)
    state.kept_ends.add(shared)
    if running.is_fetching:
        return running.fetch_end <= shared
    return state.position < shared * running.page_size

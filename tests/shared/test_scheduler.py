"""The real scheduler and the real sequences, with a pretend model."""

import zlib

from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.engine.scheduler import Scheduler
from kvrelay.kvcache.radix import RadixCache
from kvrelay.protocol.messages import Generate, Sampling
from kvrelay_decode.generation import Generation

PAGE = 4


def next_token(tokens):
    return zlib.crc32(repr(list(tokens)).encode()) % 3


def solo(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens


class Simulation:
    """A slot of the pool holds the prefix that it was computed from; every read checks it."""

    def __init__(self, pages, step_tokens=16, max_running=8, overlap_scheduling=False):
        self.cache = RadixCache(pages)
        self.admitted, self.preempted, self.finished = [], [], []
        self.scheduler = Scheduler(
            self.cache,
            step_tokens=step_tokens,
            max_running=max_running,
            on_admit=self.admitted.append,
            on_preempt=self.preempted.append,
        )
        self.step_tokens, self.max_running, self.overlap_scheduling = (
            step_tokens,
            max_running,
            overlap_scheduling,
        )
        self.slots, self.in_flight, self.computed = {}, [], 0

    def add(self, prompt, count):
        request = Generate(0, b"root", prompt, len(prompt), Sampling(max_tokens=count))
        self.scheduler.add(sequence := Generation(b"", request, PAGE))
        return sequence

    def cancel(self, sequence):
        sequence.is_finished = True
        self.scheduler.remove(sequence)

    def step(self):
        chunks, launched = self.scheduler.plan(), []
        assert sum(end - start for _, start, end in chunks) <= self.step_tokens
        assert len(self.scheduler.running) <= self.max_running
        for sequence, start, end in chunks:
            assert start < end
            tokens = [t if t >= 0 else self.in_flight[~t][1] for t in sequence.tokens]
            for at in range(end):
                slot = sequence.lease.pages[at // PAGE], at % PAGE
                if at >= start:
                    assert at // PAGE >= sequence.lease.num_published, "wrote a shared page"
                    self.slots[slot] = tokens[: at + 1]
                assert self.slots[slot] == tokens[: at + 1]
            self.computed += end - start
            self.scheduler.advance(sequence, end)
            if end == len(tokens) and sequence.is_growing:
                sequence.tokens.append(~len(launched))
                launched.append((sequence, next_token(tokens)))
        due = launched
        if self.overlap_scheduling:
            due, self.in_flight = self.in_flight, launched
        for sequence, token in due:
            if not sequence.is_finished and sequence.commit(token, None).finish_reason:
                self.scheduler.remove(sequence)
                self.finished.append(sequence)
        assert chunks or due or not self.scheduler, "stalled with work to do"
        return chunks

    def finish(self):
        for _ in range(5000):
            if not self.scheduler:
                return
            self.step()
        raise AssertionError("a sequence starved")


requests = st.tuples(
    st.sampled_from([[], [0] * 9, [1] * 16]),  # a shared prefix
    st.lists(st.integers(0, 1), min_size=1, max_size=10),
    st.integers(1, 14),  # tokens to generate
    st.integers(0, 3),  # steps before the next arrival
    st.none() | st.integers(0),  # whom to cancel then
)


@settings(max_examples=200)
@given(
    workload=st.lists(requests, min_size=1, max_size=14),
    pages=st.integers(10, 24),
    step_tokens=st.integers(1, 24),
    max_running=st.integers(1, 8),
    overlap_scheduling=st.booleans(),
)
def test_all_finish_with_their_solo_tokens_and_no_page_leaks(
    workload, pages, step_tokens, max_running, overlap_scheduling
):
    simulation = Simulation(pages, step_tokens, max_running, overlap_scheduling)
    expected = {}
    for prefix, rest, count, steps, victim in workload:
        expected[simulation.add(prefix + rest, count)] = solo(prefix + rest, count)
        for _ in range(steps):
            simulation.step()
        if victim is not None and (live := [each for each in expected if not each.is_finished]):
            simulation.cancel(cancelled := live[victim % len(live)])
            del expected[cancelled]
    simulation.finish()

    assert {each: each.tokens.tolist() for each in simulation.finished} == expected
    counts = simulation.cache.counts()
    assert (counts.pinned, counts.free + counts.cached) == (0, pages)


def test_the_youngest_is_preempted_and_goes_back_ahead_of_the_waiting():
    simulation = Simulation(pages=7, max_running=2)
    old, young, late = (simulation.add([token] * 3, 20) for token in (0, 1, 2))
    simulation.finish()
    assert simulation.preempted[0] is young
    assert old not in simulation.preempted
    assert simulation.finished == [old, young, late]


def test_a_large_prompt_is_not_overtaken_by_small_ones():
    simulation = Simulation(pages=10)
    simulation.add([0] * 8, 8)
    large = simulation.add([1] * 36, 1)
    small = [simulation.add([2, index], 2) for index in range(3)]
    simulation.finish()
    assert simulation.admitted[1:] == [large, *small]


def test_a_cold_prefix_that_arrives_together_is_computed_once():
    simulation = Simulation(pages=40, step_tokens=8)
    sequences = [simulation.add([5] * 32 + [index], 1) for index in range(6)]
    simulation.finish()
    assert simulation.computed == 32 + 6
    assert [each.cached_pages for each in sequences] == [0, 8, 8, 8, 8, 8]


def test_a_stream_gets_a_token_in_every_step_of_a_long_prompt():
    simulation = Simulation(pages=40, step_tokens=8)
    stream = simulation.add([0], 30)
    simulation.step()
    long = simulation.add([1] * 70, 1)
    for _ in range(10):
        assert [(each, end - start) for each, start, end in simulation.step()] == [
            (stream, 1),
            (long, 7),
        ]


def test_tenants_share_a_step_and_the_one_with_most_pages_is_preempted():
    simulation = Simulation(pages=30, step_tokens=16)
    long, other_long, short = (
        simulation.add([n] * size, 60) for n, size in enumerate((40, 40, 12))
    )
    short.tenant = "another"
    assert [(x.sequence, x.end) for x in simulation.scheduler.plan()] == [(long, 8), (short, 8)]
    while not simulation.preempted:
        simulation.step()
    assert simulation.preempted == [other_long]

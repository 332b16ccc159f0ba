"""The drawn tree against a page-by-page one, and the bounds on the dashboard's work."""

import random
from statistics import quantiles

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from kvrelay.kvcache.hashing import page_hashes, token_array
from kvrelay.metrics import SECONDS_BUCKETS
from kvrelay.protocol.messages import CacheChanges, PageCounts
from kvrelay_gateway.cluster.metrics import Durations, quantile
from kvrelay_gateway.dashboard import trails as trails_module
from kvrelay_gateway.dashboard.pressure import advise, read_signals
from kvrelay_gateway.dashboard.trails import MAX_TRAILS, Trail, Trails
from kvrelay_gateway.dashboard.tree import MAX_DEPTH, MAX_HOLDERS, MAX_LEAVES, draw_tree
from kvrelay_gateway.scheduling.backlog import queued_prompt_tokens
from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from tests.support.jobs import PAGE, add_worker, make_job, paths


def store(dispatcher, worker, names):
    dispatcher.on_cache_changes(worker, CacheChanges(names, []))


def draw(dispatcher, trails):
    return draw_tree(trails, dispatcher.held, list(dispatcher.workers.values()), PAGE)


def nodes(node):
    return [each for child in node.children for each in (child, *nodes(child))]


def shape(node):
    holders = {each.id: each.tokens for each in node.holders}
    return node.tokens, node.requests, sorted(holders.items()), sorted(map(shape, node.children))


def slow_shapes(chains, workers, start=0):
    shapes = []
    for name in {chain[start] for chain in chains if chain[start:]}:
        through, run = [chain for chain in chains if chain[start : start + 1] == [name]], []
        while len(after := {c[start + len(run)] for c in through if c[start + len(run) :]}) == 1:
            run += after
        held = {each.info.id: PAGE * len(each.cached.intersection(run)) for each in workers}
        holders = sorted((id, tokens) for id, tokens in held.items() if tokens)
        children = slow_shapes(through, workers, start + len(run))
        shapes.append((PAGE * len(run), len(through), holders, children))
    return sorted(shapes)


@given(st.lists(st.tuples(paths, st.integers(0, 5), st.integers(0, 5)), max_size=12))
def test_the_tree_is_the_held_part_of_the_trails(requests):
    dispatcher, trails = Dispatcher("lpm", 60), Trails()
    workers = [add_worker(dispatcher, name) for name in ("prefill-0", "decode-0")]
    jobs = [make_job(path) for path, *_ in requests]
    for job, (_, *kept) in zip(jobs, requests, strict=True):
        with trails.following([job]):
            for worker, pages in zip(workers, kept, strict=True):
                store(dispatcher, worker, job.names[:pages])
    chains = [[name for name in job.names if name in dispatcher.held] for job in jobs]
    assert shape(draw(dispatcher, trails.latest()))[-1] == slow_shapes(chains, workers)


@given(paths, st.lists(st.integers(0, 9), max_size=6))
def test_a_reply_extends_its_trail_by_the_names_that_a_worker_gives_it(path, bursts):
    job, trails = make_job(path), Trails()
    with trails.following([job]):
        for burst in bursts:
            job.output += range(burst)
            names = page_hashes(job.root, job.prompt + token_array(job.output), PAGE)
            assert trails.latest() == [Trail(names, 1, True)]
    names = page_hashes(job.root, job.prompt + token_array(job.output), PAGE)
    assert trails.latest() == ([Trail(names, 1, False)] if names else [])


def test_only_the_latest_trails_are_kept(monkeypatch):
    monkeypatch.setattr(trails_module, "MAX_PAGES", 2000)
    trails = Trails()
    for number in range(2 * MAX_TRAILS):
        with trails.following([make_job([number])]):
            pass
    assert len(trails.latest()) == MAX_TRAILS
    for number in range(30):
        with trails.following([job := make_job([number] * 100)]):
            pass
    assert [len(each.names) for each in trails.latest()] == [100] * 20
    assert trails.latest()[-1].names == job.names


class CountingSet(set):
    lookups = 0

    def __contains__(self, name):
        CountingSet.lookups += 1
        return super().__contains__(name)

    def __iter__(self):
        raise AssertionError("the cache was walked")


def test_a_large_cache_gives_a_small_picture_that_has_the_newest_trail():
    dispatcher, draws = Dispatcher("lpm", 60), random.Random(0)
    jobs = [make_job(draws.choices(range(3), k=12) + [9] * 200) for _ in range(MAX_TRAILS)]
    jobs.append(make_job([7, 7, 7]))
    held = CountingSet(name for job in jobs for name in job.names)
    for number in range(64):
        add_worker(dispatcher, f"decode-{number}").cached = held
    trails = [Trail(job.names, 1, False) for job in jobs]

    root = draw_tree(trails, held, list(dispatcher.workers.values()), PAGE)
    drawn = nodes(root)
    assert sum(not each.children for each in drawn) == MAX_LEAVES
    assert CountingSet.lookups <= 2 * len(trails) + 3 * 64 * MAX_LEAVES * MAX_DEPTH
    assert {(len(each.holders), each.num_holders) for each in drawn} == {(MAX_HOLDERS, 64)}
    assert all(len(each.children) + each.hidden_children <= 3 for each in drawn)
    assert any(each.hidden_children for each in drawn)
    assert (root.children[0].tokens, root.children[0].requests) == (3 * PAGE, 1)
    feed = msgspec.json.encode(root).decode()
    assert len(feed) < 30_000
    assert not any(job.names[0].hex()[:12] in feed for job in jobs)


def advice_for(dispatcher):
    list(dispatcher.dispatch(0))
    signals, has_decode = read_signals(dispatcher, 0), bool(dispatcher.ready("decode"))
    return advise(signals.prefill_pressure, signals.decode_pressure, has_decode=has_decode)


@pytest.mark.parametrize(
    ("jobs", "pages", "slots", "pinned", "advice"),
    [
        (2, 10, 100, 100, "none"),
        (40, 10, 100, 100, "prefill"),
        (40, 0, 8, 100, "decode"),
        (2, 10, 100, 750, "decode"),
        (40, 10, 100, 750, "both"),
        (40, 10, 2, 100, "decode"),  # prompts wait, and more prefill would not move them
    ],
)
def test_the_advice_names_the_role_that_is_short(jobs, pages, slots, pinned, advice):
    dispatcher = Dispatcher("lpm", 60)
    add_worker(dispatcher, "prefill-0")
    assert advice_for(dispatcher) == "no_decode"
    decode = add_worker(dispatcher, "decode-0", sequences=slots)
    decode.status = msgspec.structs.replace(decode.status, pages=PageCounts(1000, pinned=pinned))
    for number in range(jobs):
        dispatcher.submit(make_job([number] * pages))
    assert advice_for(dispatcher) == advice
    exact = queued_prompt_tokens(dispatcher, 0)
    assert queued_prompt_tokens(dispatcher, 0, sample=3) == exact  # the jobs are all of a size


def test_durations_read_as_prometheus_own_histogram_and_give_close_quantiles():
    draws = random.Random(0)
    values = [draws.lognormvariate(-3, 2) for _ in range(2000)] + [0, *SECONDS_BUCKETS, 1e6]
    ours, theirs = CollectorRegistry(), CollectorRegistry()
    ours.register(durations := Durations("gap_seconds", "A gap"))
    histogram = Histogram("gap_seconds", "A gap", buckets=SECONDS_BUCKETS, registry=theirs)
    for value in values:
        durations.observe(value)
        histogram.observe(value)
    assert generate_latest(ours) == generate_latest(theirs)
    for percent in (50, 95):
        exact = quantiles(values, n=100)[percent - 1]
        assert quantile(durations.counts, percent / 100) == pytest.approx(exact, rel=0.05)

"""The real queue, routing and books, with pretend workers and no model."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.kvcache.radix import RadixCache
from kvrelay.protocol.messages import CacheChanges, Load, Sampling
from kvrelay_gateway.scheduling.chains import Chains
from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from kvrelay_gateway.scheduling.queue import WaitingQueue
from tests.support.jobs import PAGE, add_worker, make_job, paths


def cached_pages(job, held):
    return next((at for at, name in enumerate(job.names) if name not in held), len(job.names))


@settings(max_examples=300)
@given(
    policy=st.sampled_from(["lpm", "fcfs", "priority"]),
    bound=st.sampled_from([0, 6, 1000]),
    events=st.lists(
        st.tuples(
            st.sampled_from(["add", "add", "store", "evict", "take", "cancel"]),
            paths,
            st.integers(0, 1),
        ),
        min_size=10,
        max_size=60,
    ),
)
def test_the_front_is_always_what_a_full_sort_would_give(policy, bound, events):
    held, stored, waiting = set(), [], []
    queue = WaitingQueue(policy, bound, held)
    for now, (event, path, number) in enumerate(events):
        if event == "add":
            waiting.append(make_job(path, priority=number, arrived_at=now))
            queue.add(waiting[-1])
        elif event == "store":
            stored.append(make_job(path).names)
            new = set(stored[-1]) - held
            held.update(new)
            queue.on_pages_held(new)
        elif event == "evict" and stored:
            stored.pop(-number)
            held.intersection_update(name for names in stored for name in names)
        elif event == "cancel" and waiting:
            queue.remove(waiting.pop(-number))
        if event == "take" and waiting:
            ranks = {
                "lpm": lambda job: (job.priority, -cached_pages(job, held)),
                "priority": lambda job: job.priority,
                "fcfs": lambda job: 0,
            }
            is_overdue = now - waiting[0].arrived_at >= bound
            expected = waiting[0] if is_overdue else min(waiting, key=ranks[policy])
            assert queue.first(now) is expected
            waiting.remove(expected)
            queue.remove(expected)
        assert len(queue) == len(waiting)
    for job in waiting:
        queue.remove(job)
    assert not queue._watchers
    assert not queue._heap


def test_order_costs_a_few_lookups_a_request_at_ten_thousand_waiting():
    class CountingSet(set):
        lookups = 0

        def __contains__(self, name):
            self.lookups += 1
            return super().__contains__(name)

    rng, held = random.Random(0), CountingSet()
    queue = WaitingQueue("lpm", 1000, held)
    for index in range(10_000):
        queue.add(make_job([0] * rng.randrange(8) + [index + 1]))
    held.update(make_job([0] * 8).names)
    queue.on_pages_held(held)
    order = []
    while job := queue.first(0):
        queue.remove(job)
        order.append((-len(job.names), job.id))
    assert order == sorted(order)
    assert len(order) == 10_000
    assert held.lookups < 15 * 10_000


@settings(max_examples=200)
@given(
    arrivals=st.lists(paths, min_size=1, max_size=25),
    rng=st.randoms(use_true_random=False),
    policy=st.sampled_from(["lpm", "fcfs", "priority"]),
)
def test_no_job_starves_no_worker_is_overbooked_and_the_books_close(arrivals, rng, policy):
    bound = 5
    dispatcher = Dispatcher(policy, bound)
    for name in ("prefill-0", "prefill-1", "decode-0", "decode-1"):
        add_worker(dispatcher, name, pages=9, sequences=3, step_tokens=4)
    waiting, running = [], []
    for now in range(1000):
        if arrivals:
            waiting.append(make_job(arrivals.pop(), arrived_at=now, priority=rng.randrange(2)))
            dispatcher.submit(waiting[-1])
        for job, route in dispatcher.dispatch(now):
            if job in waiting:
                assert job is waiting[0] or now - waiting[0].arrived_at < bound
                waiting.remove(job)
                running.append(job)
            jobs = route.decode.jobs
            pages = {name for each in jobs for name in each.names}
            assert len(jobs) <= 3
            assert len(pages) + sum(each.private_pages for each in jobs) <= 9
        event = rng.randrange(8) if now < 100 else 0
        if event < 3 and running:
            dispatcher.remove(running.pop(rng.randrange(len(running))))
        elif event < 5 and running:
            dispatcher.on_prompt_done(job := rng.choice(running))
            if job in dispatcher.routes and not job.output:
                dispatcher.on_output(job, [0])
        elif event == 5 and waiting:
            dispatcher.remove(waiting.pop(rng.randrange(len(waiting))))
        elif event == 6:
            name = rng.choice(sorted(dispatcher.workers))
            dispatcher.remove_worker(dispatcher.workers[name])
            add_worker(dispatcher, name, pages=9, sequences=3, step_tokens=4)
        if not (arrivals or waiting or running):
            break
    assert not (waiting or running or dispatcher.routes or dispatcher.num_waiting)
    assert not (dispatcher.held.cached or dispatcher.held.booked)
    for worker in dispatcher.workers.values():
        assert (worker.jobs, worker.booked, worker.backlog_tokens) == (set(), set(), 0)
        assert worker.load == Load()


def test_followers_of_a_cold_prefix_go_where_it_is_being_computed():
    dispatcher = Dispatcher("lpm", 60)
    for name in ("prefill-0", "prefill-1", "decode-0", "decode-1"):
        add_worker(dispatcher, name, sequences=4)
    for index in range(8):
        dispatcher.submit(make_job([7] * 100 + [index]))
    routes = [route for _, route in dispatcher.dispatch(0)]
    assert len(routes) == 8
    assert sum(route.prefill_tokens for route in routes) == (100 + 8) * PAGE


def test_cold_prompts_stay_at_the_gateway_while_prefill_is_behind():
    dispatcher = Dispatcher("lpm", 60)
    add_worker(dispatcher, "prefill-0", step_tokens=PAGE)
    add_worker(dispatcher, "decode-0")
    jobs = [make_job([index] * 4) for index in range(3)]
    for job in jobs:
        dispatcher.submit(job)
    assert [job for job, _ in dispatcher.dispatch(0)] == jobs[:1]
    dispatcher.on_prompt_done(jobs[0])
    assert [job for job, _ in dispatcher.dispatch(0)] == jobs[1:2]


def test_room_is_booked_for_the_near_future_of_a_reply():
    dispatcher = Dispatcher("lpm", 60)
    add_worker(dispatcher, "decode-0", pages=100)  # each books 1 + 128 tokens, so 33 pages
    for _ in range(5):
        job = make_job([])
        job.sampling = Sampling(max_tokens=399)
        dispatcher.submit(job)
    assert len(list(dispatcher.dispatch(0))) == 3


@pytest.mark.parametrize(("policy", "low", "high"), [("lpm", 0.97, 1), ("fcfs", 0, 0.2)])
def test_hit_rate_with_more_prefixes_than_the_pool_holds(policy, low, high):
    groups, each, pages = 192, 4, 64
    dispatcher = Dispatcher(policy, 1000)
    worker, cache = add_worker(dispatcher, "decode-0", pages=1024, sequences=32), RadixCache(1024)
    jobs = [make_job([index % groups] * pages + [index]) for index in range(groups * each)]
    random.Random(0).shuffle(jobs)
    for job in jobs:
        dispatcher.submit(job)

    hits, running = 0, []
    while dispatcher.num_waiting:
        for job, _ in dispatcher.dispatch(0):
            lease = cache.acquire(job.names)
            hits += len(lease.pages)
            cache.grow(lease, len(job.names) + job.private_pages - len(lease.pages))
            cache.publish(lease, job.names)
            running.append((job, lease))
        job, lease = running.pop(0)
        cache.release(lease)
        dispatcher.on_cache_changes(worker, cache.take_changes() or CacheChanges([], []))
        dispatcher.remove(job)
    assert low <= hits / (groups * (each - 1) * pages) <= high


@given(st.lists(paths, max_size=12), st.randoms())
def test_chains_hold_the_union_of_those_that_were_added_and_not_removed(arrivals, rng):
    chains, present = Chains(), []
    while arrivals or present:
        if arrivals and (not present or rng.random() < 0.6):
            present.append(names := make_job(arrivals.pop()).names)
            new = [name for name in names if name not in chains]
            assert chains.add_chain(names) == new
        else:
            chains.remove_chain(present.pop(rng.randrange(len(present))))
        assert chains == {name for names in present for name in names}


@given(paths, st.lists(st.integers(0, 9), max_size=30), st.integers(0, 200))
def test_the_pages_booked_for_a_reply_keep_up_with_it(path, bursts, unused):
    dispatcher, job = Dispatcher("lpm", 60), make_job(path)
    job.sampling = Sampling(max_tokens=sum(bursts) + unused)
    worker = add_worker(dispatcher, "decode-0")
    dispatcher.submit(job)
    list(dispatcher.dispatch(0))
    for burst in bursts:
        dispatcher.on_output(job, [0] * burst)
        assert worker.private_pages == job.private_pages

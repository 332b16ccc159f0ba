"""Tenants' shares and versions of the weights, in the real dispatcher with pretend workers."""

import math
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kvrelay.kvcache.radix import RadixCache
from kvrelay.protocol.messages import CacheChanges, Fingerprint, Load, Sampling
from kvrelay_gateway.budget import Budget
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from kvrelay_gateway.scheduling.job import JobState, VersionPin
from kvrelay_gateway.scheduling.tenants import TURN_TOKENS
from tests.support.jobs import PAGE, add_worker, make_job, paths


def submit(dispatcher, tenant, count, path=(), **fields):
    jobs = [make_job(path, tenant=tenant, **fields) for _ in range(count)]
    for job in jobs:
        dispatcher.submit(job)
    return jobs


def running(dispatcher):
    list(dispatcher.dispatch(0))
    return Counter(job.tenant for job in dispatcher.routes)


def test_a_key_alone_gets_everything_and_newcomers_take_even_shares():
    dispatcher = Dispatcher("lpm", 60)
    add_worker(dispatcher, "decode-0", sequences=12)
    submit(dispatcher, "a", 50, priority=-100)
    assert running(dispatcher) == {"a": 12}
    few = submit(dispatcher, "b", 2, priority=100)
    assert running(dispatcher) == {"a": 10, "b": 2}
    submit(dispatcher, "c", 50)
    assert running(dispatcher) == {"a": 5, "b": 2, "c": 5}
    for job in few:
        dispatcher.remove(job)
    assert running(dispatcher) == {"a": 6, "c": 6}


def test_the_least_urgent_and_then_the_youngest_is_preempted_and_is_first_to_return():
    dispatcher = Dispatcher("lpm", 60)
    add_worker(dispatcher, "decode-0", sequences=4)
    lazy = submit(dispatcher, "a", 2, priority=5)
    running(dispatcher)
    submit(dispatcher, "a", 9)
    running(dispatcher)
    (visitor,) = submit(dispatcher, "b", 1)
    running(dispatcher)
    assert [job.state for job in lazy] == [JobState.PREFILLING, JobState.INTERRUPTED]
    dispatcher.remove(visitor)
    assert [job for job, _ in dispatcher.dispatch(0)] == lazy[1:]


def test_pages_are_shared_when_they_run_out_before_slots():
    dispatcher = Dispatcher("lpm", 60)
    add_worker(dispatcher, "decode-0", pages=100, sequences=64, step_tokens=10_000)
    for tenant, expected in (("a", {"a": 10}), ("b", {"a": 5, "b": 5})):
        for index in range(20):
            submit(dispatcher, tenant, 1, [ord(tenant) * 100 + index] * 9)
        assert running(dispatcher) == expected


def test_with_more_keys_than_slots_they_take_turns():
    dispatcher, order = Dispatcher("lpm", 60), []
    add_worker(dispatcher, "decode-0", sequences=1)
    for tenant in "abc":
        submit(dispatcher, tenant, 1)[0].sampling = Sampling(max_tokens=1000)
    for _ in range(12):
        order += running(dispatcher)
        dispatcher.on_output(next(iter(dispatcher.routes)), [0] * (TURN_TOKENS // 2))
    assert "".join(order) == "aabbccaabbcc"


def test_one_keys_prompts_at_prefill_do_not_keep_anothers_at_the_gateway():
    dispatcher = Dispatcher("lpm", 60)
    add_worker(dispatcher, "prefill-0", step_tokens=PAGE)
    add_worker(dispatcher, "decode-0")
    for index in range(6):
        submit(dispatcher, "ab"[index // 3], 1, [index] * 50)
    assert running(dispatcher) == {"a": 1, "b": 1}


def test_a_gateway_gives_up_the_slots_that_another_has_claimed():
    dispatcher = Dispatcher("lpm", 60)
    worker = add_worker(dispatcher, "decode-0", sequences=8)
    submit(dispatcher, "a", 20)
    running(dispatcher)
    worker.status = replace(worker.status, others=Load(sequences=3), busy_others=1)
    dispatcher.yield_to_other_gateways()
    assert running(dispatcher) == {"a": 5}


@pytest.mark.parametrize(("can_wait", "first"), [(False, 0), (True, 1)])
def test_only_a_job_that_can_wait_is_overtaken_past_the_bound(can_wait, first):
    dispatcher = Dispatcher("lpm", 60)
    worker = add_worker(dispatcher, "decode-0", sequences=1)
    jobs = [submit(dispatcher, "", 1, [page], can_wait=can_wait)[0] for page in (1, 2)]
    dispatcher.on_cache_changes(worker, CacheChanges(jobs[1].names, []))
    assert [job for job, _ in dispatcher.dispatch(1000)] == [jobs[first]]


def test_the_pressure_workload_keeps_its_hit_rate_beside_a_flooding_key():
    groups, each, pages = 192, 4, 64
    dispatcher, cache = Dispatcher("lpm", 1000), RadixCache(1024)
    worker = add_worker(dispatcher, "decode-0", pages=1024, sequences=32)
    jobs = [make_job([at % groups] * pages + [at], tenant="a") for at in range(groups * each)]
    random.Random(0).shuffle(jobs)
    for index in range(3000):
        submit(dispatcher, "flood", 1, [1000 + index] * 8)
    hits, leases = {}, {}
    dispatcher.on_preempt = lambda job, _: cache.release(leases.pop(job))
    for step in range(10**6):
        for job in jobs if step == 50 else ():
            dispatcher.submit(job)
        for job, _ in dispatcher.dispatch(0):
            lease = leases[job] = cache.acquire(job.names)
            hits.setdefault(job, len(lease.pages))
            cache.grow(lease, len(job.names) + job.private_pages - len(lease.pages))
            cache.publish(lease, job.names)
        if step > 50 and "a" not in dispatcher.tenants:
            break
        cache.release(leases.pop(oldest := next(iter(leases))))
        dispatcher.on_cache_changes(worker, cache.take_changes() or CacheChanges([], []))
        dispatcher.remove(oldest)
    assert "flood" in dispatcher.tenants
    assert sum(map(hits.get, jobs)) / (groups * (each - 1) * pages) >= 0.97


def add_version(dispatcher, name, version, **capacity):
    worker = add_worker(dispatcher, name, **capacity)
    worker.info = replace(worker.info, started_at=version)
    fingerprint = Fingerprint(f"weights {version}", "float32", PAGE, version=f"v{version}")
    worker.status = replace(worker.status, fingerprint=fingerprint)
    return worker


def test_new_jobs_prefer_the_newest_version_and_use_only_its_workers():
    dispatcher = Dispatcher("lpm", 60)
    for version in (1, 2):
        add_version(dispatcher, f"prefill-{version}", version)
        add_version(dispatcher, f"decode-{version}", version, sequences=2)
    submit(dispatcher, "", 3, [1, 2, 3])
    routes = [(x.prefill.info.id, x.decode.info.id) for _, x in dispatcher.dispatch(0)]
    assert routes == [("prefill-2", "decode-2")] * 2 + [("prefill-1", "decode-1")]


def test_only_a_job_that_has_given_tokens_waits_for_its_own_version():
    dispatcher = Dispatcher("lpm", 60)
    old = add_version(dispatcher, "decode-1", 1)
    begun, unbegun = submit(dispatcher, "", 2)
    running(dispatcher)
    dispatcher.on_output(begun, [0])
    add_version(dispatcher, "decode-2", 2)
    dispatcher.remove_worker(old)
    (later,) = submit(dispatcher, "", 1)
    assert [job for job, _ in dispatcher.dispatch(0)] == [unbegun, later]
    assert (list(dispatcher.stranded), dispatcher.num_waiting) == ([begun], 1)
    again = add_version(dispatcher, "decode-3", 1)
    assert [(job, route.decode) for job, route in dispatcher.dispatch(0)] == [(begun, again)]


def test_a_draining_worker_is_given_the_rest_of_the_requests_that_it_began():
    dispatcher = Dispatcher("lpm", 60)
    old = add_version(dispatcher, "decode-1", 1, sequences=2)
    choices = submit(dispatcher, "", 5, pin=VersionPin())
    running(dispatcher)
    add_version(dispatcher, "decode-2", 2)
    old.status = replace(old.status, state="draining")
    running(dispatcher)
    assert old.jobs == set(choices)


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), paths, st.integers(1, 3)), max_size=15),
    st.integers(),
)
def test_every_job_ends_on_one_version_and_the_books_close(requests, seed):
    rng = random.Random(seed)
    dispatcher, versions = Dispatcher("lpm", 5), {}
    shape = {"pages": 12, "sequences": 3, "step_tokens": 4}
    workers = {"prefill-0": 1, "decode-0": 1, "decode-1": 2}
    for name, version in workers.items():
        add_version(dispatcher, name, version, **shape)
    for now in range(300):
        if requests:
            tenant, path, n = requests.pop()
            submit(dispatcher, tenant, n, path, pin=VersionPin(), arrived_at=now)
        for _ in range(3):
            assert all(len(route.decode.jobs) <= 3 for _, route in dispatcher.dispatch(now))
        assert not list(dispatcher.dispatch(now))  # so nobody preempts without end
        assert dispatcher.num_waiting == dispatcher.waiting_by_tenant().total()
        if rng.random() < 0.1 and now < 50:
            dispatcher.remove_worker(dispatcher.workers[name := rng.choice(sorted(workers))])
            add_version(dispatcher, name, workers[name], **shape)
        elif dispatcher.routes:
            job = rng.choice(list(dispatcher.routes))
            fingerprint = dispatcher.routes[job].decode.status.fingerprint
            assert versions.setdefault(job.pin, fingerprint) == fingerprint
            dispatcher.on_prompt_done(job)
            dispatcher.on_output(job, [0])
            if len(job.output) == 2:
                dispatcher.remove(job)
    assert not (dispatcher.tenants or dispatcher.routes or dispatcher.stranded)
    assert not dispatcher.held.booked
    for worker in dispatcher.workers.values():
        assert (worker.load, +worker.backlog_by_tenant) == (Load(), {})


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 40)), max_size=60))
def test_a_budget_grants_an_even_share_and_stays_within_its_bound(requests):
    budget, holds = Budget(120, "it is full"), []
    for tenant, size in requests:
        is_entitled = budget.held[tenant] + size <= 120 / 4
        try:
            holds.append(budget.hold(tenant, size))
        except ApiError as error:
            assert (error.status, is_entitled) == (429, False)
        assert budget.held.total() <= 120 * (1 + math.log(len(budget.held)))
    for hold in holds:
        hold.resize(0)
    assert not budget.held

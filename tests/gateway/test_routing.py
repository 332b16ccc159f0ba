"""Where jobs go: by what is cached, by load, and around suspects and other gateways."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kvrelay.kvcache.hashing import token_array
from kvrelay.protocol.messages import Adapter, CacheChanges, Holder, Load, decode, encode
from kvrelay_gateway.scheduling import routing
from kvrelay_gateway.scheduling.backlog import queued_prompt_tokens
from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from tests.support.jobs import PAGE, add_worker, make_job, paths


def hold(dispatcher, worker, path):
    dispatcher.on_cache_changes(worker, CacheChanges(make_job(path).names, []))


def route_of(dispatcher, job):
    dispatcher.submit(job)
    return dict(dispatcher.dispatch(0)).get(job)


@settings(max_examples=300)
@given(workers=st.lists(st.tuples(paths, st.integers(0, 30)), min_size=1, max_size=6), path=paths)
def test_the_shortcuts_choose_what_pricing_every_worker_would(workers, path):
    dispatcher, job = Dispatcher("lpm", 60), make_job(path)
    for index, (held, backlog) in enumerate(workers):
        hold(dispatcher, worker := add_worker(dispatcher, f"decode-{index}"), held)
        worker.backlog_tokens = backlog
    decodes = dispatcher.ready("decode")
    most = max(job.pages_in(each) for each in decodes)

    def price(worker):
        fetched = (most - job.pages_in(worker)) * PAGE
        return routing.BACKLOG_COST * worker.backlog_tokens + routing.FETCH_COST * fetched

    route = routing.choose_route(job, decodes, [])
    assert price(route.decode) == min(map(price, decodes))
    assert route.decode_tokens == job.tokens_after(most)


def test_a_prefix_stays_on_its_holder_until_load_outweighs_a_fetch():
    dispatcher = Dispatcher("lpm", 60)
    decodes = [add_worker(dispatcher, f"decode-{n}", pages=10**5, sequences=99) for n in range(4)]
    hold(dispatcher, decodes[2], [7] * 500)
    routes = [route_of(dispatcher, make_job([7] * 500 + [index])) for index in range(40)]
    assert [route.decode for route in routes[:2]] == [decodes[2]] * 2
    moved = next(route for route in routes if route.decode is not decodes[2])
    assert moved.message(make_job([])).holder == Holder("decode-2", 500)
    spread = Counter(route.decode for route in routes)
    assert max(spread.values()) - min(spread[each] for each in decodes) <= 2


@pytest.mark.parametrize(("local", "pages"), [(0, 10), (10 * PAGE - 1, 10), (10 * PAGE, None)])
def test_prefill_is_told_of_a_holder_unless_the_gain_is_short(local, pages):
    dispatcher, job = Dispatcher("lpm", 60), make_job([7] * 30)
    add_worker(dispatcher, "prefill-0", local=local)
    add_worker(dispatcher, "decode-0")
    hold(dispatcher, add_worker(dispatcher, "decode-1", pages=20), [7] * 10)  # too small to run it
    message = route_of(dispatcher, job).message(job)
    assert (message.holder, message.prefill) == (None, "prefill-0")
    assert message.prefill_holder == (Holder("decode-1", pages) if pages else None)


def test_cold_prompts_take_turns_and_go_first_to_pools_with_free_pages():
    dispatcher = Dispatcher("lpm", 60)
    decodes = [add_worker(dispatcher, f"decode-{n}", pages=20) for n in range(3)]
    hold(dispatcher, decodes[0], [9] * 20)
    chosen = []
    for index in range(4):
        chosen.append(route_of(dispatcher, job := make_job([index] * 5)).decode)
        dispatcher.remove(job)
    assert chosen == [decodes[1], decodes[2]] * 2


@pytest.mark.parametrize(("others", "busy", "ours"), [(0, 0, 8), (2, 1, 6), (8, 1, 4), (80, 19, 1)])
def test_a_gateway_books_what_the_others_leave_and_at_least_its_share(others, busy, ours):
    dispatcher = Dispatcher("lpm", 60)
    decode = add_worker(dispatcher, "decode-0", sequences=8)
    decode.status = replace(decode.status, others=Load(sequences=others), busy_others=busy)
    assert sum(bool(route_of(dispatcher, make_job([]))) for _ in range(10)) == ours


def test_suspects_never_share_a_worker_use_no_prefill_and_hold_up_nobody():
    dispatcher, suspects = Dispatcher("lpm", 60), [make_job([index]) for index in range(2)]
    add_worker(dispatcher, "prefill-0")
    dead = add_worker(dispatcher, "decode-0")
    for job in suspects:
        route_of(dispatcher, job)
        job.is_suspect = True
    dispatcher.remove_worker(dead)
    add_worker(dispatcher, "decode-1")
    dispatcher.submit(newcomer := make_job([5]))
    routes = dict(dispatcher.dispatch(0))
    assert list(routes) == [suspects[0], newcomer]
    assert routes[suspects[0]].prefill is None
    dispatcher.clear_suspect(suspects[0])
    assert list(dict(dispatcher.dispatch(0))) == [suspects[1]]


@pytest.mark.parametrize(("sequences", "prompts_counted"), [(8, 3), (1, 1)])
def test_the_queue_asks_for_more_prefill_only_while_decode_has_room(sequences, prompts_counted):
    dispatcher = Dispatcher("lpm", 60)
    add_worker(dispatcher, "prefill-0", step_tokens=PAGE)
    add_worker(dispatcher, "decode-0", sequences=sequences)
    for index in range(3):
        route_of(dispatcher, make_job([index] * 10))
    backlog = queued_prompt_tokens(dispatcher, 0)
    assert (sum(backlog), backlog.decode) == (prompts_counted * (10 * PAGE + 1), 1)


@given(*[st.lists(st.integers(0, 2**31 - 1), min_size=least, max_size=40) for least in (1, 0)])
def test_a_sealed_message_arrives_as_the_open_one_does(prompt, output):
    job = make_job([], output=output)
    job.prompt = token_array(prompt)
    arrived = decode(memoryview(encode(job.message("prefill", is_preencoded=True))))
    assert arrived == job.message("prefill")
    assert arrived.tokens == prompt + output


def test_an_adapter_stays_where_it_is_loaded_until_load_outweighs_that():
    dispatcher, adapter = Dispatcher("lpm", 60), Adapter("a", "digest")
    decodes = [add_worker(dispatcher, f"decode-{n}", sequences=99) for n in range(3)]
    decodes[1].status = replace(decodes[1].status, adapters=("digest",))
    chosen = [route_of(dispatcher, make_job([], adapter=adapter)).decode for _ in range(14)]
    assert chosen[:6] == [decodes[1]] * 6 and len(set(chosen)) == 2


def test_a_worker_is_told_where_queued_and_cached_prompts_part_from_its_own():
    dispatcher = Dispatcher("fcfs", 60)
    hold(dispatcher, add_worker(dispatcher, "decode-0", sequences=1), [0, 9])
    first, *others = (make_job(x, branches=()) for x in ([0] * 6, [0, 0, 1], [0, 0, 0, 0, 1]))
    for job in (first, *others):
        dispatcher.submit(job)
    ((job, route),) = dispatcher.dispatch(0)
    assert (job, sorted(route.message(job).branches)) == (first, [1, 2, 4])
    for job in (first, *others):
        dispatcher.remove(job)
    assert not dispatcher._queued

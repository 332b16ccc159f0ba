"""The order of the gateway's queue, on a server that runs one request at a time."""

import asyncio
import resource
import signal
from contextlib import contextmanager

import pytest

from tests.support.cluster import Cluster
from tests.support.models import prompt
from tests.support.server import GREEDY, cached_tokens, tokens_of


@contextmanager
def one_at_a_time(model, *flags, with_prefill=False, **settings):
    """`flags` are the gateway's, and `settings` every service's."""
    with Cluster(model.folder, MAX_RUNNING_REQUESTS=1, **settings) as cluster:
        server = cluster.gateway(*flags)
        server.decode = cluster.decode(MAX_STEP_TOKENS=512)
        server.wait_to_see(server.decode, *([cluster.prefill()] if with_prefill else []))
        yield server


@contextmanager
def paused(server):
    """Holds the decode worker still, so that a queue forms however fast the machine is."""
    server.decode.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.decode.send_signal(signal.SIGCONT)


async def until_waiting(session, count):
    async with asyncio.timeout(120):
        while True:
            async with session.get("/v1/cluster") as response:
                if (await response.json())["waiting"] == count:
                    return
            await asyncio.sleep(0.01)


async def finishing_order(server, requests, before_release=None):
    """Queues {name: (prompt, fields)} in order, behind one that is running."""
    order = []

    async def send(name, tokens, fields):
        await server.post(session, tokens, 3, **fields)
        order.append(name)

    async with server.session() as session:
        with paused(server):
            body = {"prompt": [5], "max_tokens": 1, "stream": True}
            running = await session.post("/v1/completions", json=body)
            tasks = []
            for name, (tokens, fields) in requests.items():
                tasks.append(asyncio.create_task(send(name, tokens, fields)))
                await until_waiting(session, len(tasks))
            if before_release:
                await before_release(session)
        await asyncio.gather(running.read(), *tasks)
    return order


@pytest.mark.slow
async def test_ten_thousand_waiting_are_still_in_lpm_order(llama):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    hot = prompt(80, "hot")
    with one_at_a_time(llama, "--max-overtake-seconds", 3600) as server:
        server.complete(hot, 1)
        server.wait_for_index()
        async with server.session() as session:
            # Long replies keep the queue full, where a pause this long would count as a death.
            cold = []
            for _ in range(10):
                batch = [prompt(20, len(cold) + index) for index in range(1020)]
                bodies = [{"prompt": each, "max_tokens": 2000, "stream": True} for each in batch]
                cold += await asyncio.gather(
                    *(session.post("/v1/completions", json=each | GREEDY) for each in bodies)
                )
            assert server.ok("/v1/cluster")["waiting"] >= 10_000

            order = []

            async def send(pages):
                reply = await server.post(session, hot[: 16 * pages] + prompt(3, pages), 3)
                order.append(cached_tokens(reply) // 16)

            with paused(server):
                await asyncio.sleep(0.3)  # for updates that were already on their way
                waiting = server.ok("/v1/cluster")["waiting"]
                tasks = [asyncio.create_task(send(pages)) for pages in (1, 3, 2, 4)]
                await until_waiting(session, waiting + 4)
            await asyncio.gather(*tasks)
            assert order == [4, 3, 2, 1]
            assert server.ok("/v1/cluster")["waiting"] >= 10_000
            for response in cold:
                response.close()
        server.wait_until_idle()


@pytest.fixture(scope="module")
def bounded(llama):
    flags = ("--max-overtake-seconds", 2, "--max-queued-requests", 6)
    with one_at_a_time(llama, *flags) as server:
        yield server


async def test_past_the_bound_nothing_overtakes_a_cold_request(bounded):
    hot = prompt(64, "hot")
    bounded.complete(hot, 1)
    bounded.wait_for_index()
    requests = {"cold": (prompt(64, "cold"), {})}
    requests |= {f"hot{index}": ([*hot, index], {}) for index in range(3)}
    order = await finishing_order(bounded, requests, lambda _: asyncio.sleep(2))
    assert order == list(requests)


@pytest.mark.slow
async def test_steady_hot_traffic_does_not_starve_a_cold_request(bounded):
    hot = prompt(64, "steady")
    bounded.complete(hot, 1)
    bounded.wait_for_index()

    async def keep_busy():
        for _ in range(2000):
            await bounded.post(session, hot, 40)

    async with bounded.session() as session:
        traffic = [asyncio.create_task(keep_busy()) for _ in range(5)]
        await until_waiting(session, 4)
        reply = await bounded.post(session, prompt(64, "starved"), 1)
        assert not any(task.done() for task in traffic)
        for task in traffic:
            task.cancel()
    assert reply["stats"]["queue_ms"] >= 2000  # it was overtaken, up to the bound
    bounded.wait_until_idle()


async def test_a_full_queue_answers_429(bounded):
    async def one_more(session):
        async with session.post("/v1/completions", json={"prompt": "Hi"}) as response:
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
            assert (await response.json())["error"]["type"] == "rate_limit_error"

    requests = {index: ([index], {}) for index in range(6)}
    assert await finishing_order(bounded, requests, one_more) == list(range(6))


async def test_a_lower_priority_goes_first(bounded):
    requests = {priority: ([9], {"priority": priority}) for priority in (5, -1, 0)}
    assert await finishing_order(bounded, requests) == [-1, 0, 5]


async def test_with_caching_off_the_order_is_fcfs_and_the_hand_off_works(llama):
    with one_at_a_time(llama, "--disable-radix-cache", with_prefill=True) as server:
        assert "fcfs" in server.log
        for _ in range(2):
            reply = server.complete(prompt(300), 8)
            assert tokens_of(reply) == llama.greedy(prompt(300), 8)
            assert (cached_tokens(reply), reply["stats"]["transferred_tokens"]) == (0, 288)
        requests = {"cold": (prompt(50), {}), "repeated": (prompt(300), {})}
        assert await finishing_order(server, requests) == ["cold", "repeated"]
        status, reply = server.call("/v1/completions", {"prompt": "Hi", "priority": 1})
        assert (status, reply["error"]["param"]) == (400, "priority")


async def test_the_priority_policy_ignores_the_cache_on_a_short_dummy_model(llama):
    settings = {"LOAD_FORMAT": "dummy", "MAX_MODEL_LEN": 64}
    with one_at_a_time(llama, "--scheduling-policy", "priority", **settings) as server:
        reply = server.complete(prompt(50), 100)
        assert (len(tokens_of(reply)), reply["choices"][0]["finish_reason"]) == (14, "length")
        assert tokens_of(reply) != llama.greedy(prompt(50), 14)
        server.wait_for_index()
        requests = {
            "cold": (prompt(40), {}),
            "cached": (prompt(50), {}),
            "urgent": (prompt(30), {"priority": -1}),
        }
        assert await finishing_order(server, requests) == ["urgent", "cold", "cached"]

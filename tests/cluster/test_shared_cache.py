"""One cache across workers and gateways."""

import asyncio
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.models import prompt
from tests.support.server import cached_tokens, tokens_of, wait_for

PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4  # layers, K and V, heads, their size, tokens, float32


def hits(gateway):
    return {
        key[1]: value
        for key, value in gateway.metrics().items()
        if key[0] == "kvrelay_prompt_tokens_total" and value
    }


def hold_on_a_full_worker(cluster, gateway, tokens, reply_tokens=1):
    """Returns the holder, and the stream that keeps it from taking another request."""
    holder = cluster.decode("--max-running-requests", 1, fault="dawdles")
    gateway.wait_to_see(holder)
    gateway.complete(tokens, reply_tokens)
    gateway.wait_for_index()
    occupant = gateway.stream([5], 2000)
    next(occupant)
    return holder, occupant


def test_a_conversation_moves_to_a_new_worker_with_its_generated_kv(cluster, llama):
    gateway = cluster.gateway()
    holder, occupant = hold_on_a_full_worker(cluster, gateway, prompt(100), reply_tokens=93)
    newcomer = cluster.decode()
    gateway.wait_to_see(holder, newcomer)
    second = prompt(100) + llama.greedy(prompt(100), 93) + prompt(3)
    reply = gateway.complete(second, 5)
    occupant.close()

    assert tokens_of(reply) == llama.greedy(second, 5)
    assert reply["stats"]["decode_worker"] == newcomer.id
    assert (cached_tokens(reply), reply["stats"]["transferred_tokens"]) == (192, 192)
    assert hits(gateway)["peer"] == 192
    assert holder.metrics()["kvrelay_transfer_bytes_total", "sent"] == 12 * PAGE_BYTES
    assert newcomer.metrics()["kvrelay_transfer_bytes_total", "received"] == 12 * PAGE_BYTES
    assert newcomer.metrics()["kvrelay_transfer_seconds_count", "fetch"] == 1


def test_prefill_fetches_a_prefix_from_a_third_worker_and_computes_the_rest(cluster, llama):
    gateway, prefix = cluster.gateway(), prompt(320)
    holder, occupant = hold_on_a_full_worker(cluster, gateway, prefix)
    prefill, decode = cluster.prefill(), cluster.decode()
    gateway.wait_to_see(holder, prefill, decode)

    reply = gateway.complete(prefix + prompt(100), 5)
    occupant.close()
    assert tokens_of(reply) == llama.greedy(prefix + prompt(100), 5)
    assert (cached_tokens(reply), reply["stats"]["prefill_worker"]) == (320, prefill.id)
    assert prefill.metrics()["kvrelay_transfer_bytes_total", "received"] == 20 * PAGE_BYTES
    gateway.wait_until_idle()


def test_where_fetching_costs_as_much_as_computing_no_holder_is_asked(cluster):
    gateway = cluster.gateway("--fetch-cost", 1)
    holder, occupant = hold_on_a_full_worker(cluster, gateway, prompt(320))
    gateway.wait_to_see(holder, cluster.decode())
    reply = gateway.complete([*prompt(320), 6], 1)
    occupant.close()
    assert (cached_tokens(reply), reply["stats"]["transferred_tokens"]) == (0, 0)


def test_a_holder_that_has_stopped_costs_only_time(cluster, llama):
    gateway = cluster.gateway()
    holder, occupant = hold_on_a_full_worker(cluster, gateway, prompt(320))
    decode = cluster.decode("--heartbeat-timeout-seconds", 1)
    gateway.wait_to_see(holder, decode)
    holder.send_signal(signal.SIGSTOP)
    reply = gateway.complete([*prompt(320), 6], 5)
    occupant.close()
    assert (tokens_of(reply), cached_tokens(reply)) == (llama.greedy([*prompt(320), 6], 5), 0)
    assert f"{reply['id']}: a fetch failed" in decode.log


def test_evicted_pages_come_back_from_host_memory(cluster, llama):
    gateway = cluster.gateway()
    decode = cluster.decode("--max-total-tokens", 256, "--host-cache-gb", 0.001)
    gateway.wait_to_see(decode)
    prompts = [prompt(241, seed) for seed in range(4)]
    for each in prompts:
        gateway.complete(each, 15)
    gateway.wait_for_index()
    assert decode.metrics()["kvrelay_host_cache_pages"] == 45
    for each in prompts:
        reply = gateway.complete(each, 15)
        assert (tokens_of(reply), cached_tokens(reply)) == (llama.greedy(each, 15), 240)
    assert hits(gateway) == {"host": 960, "computed": 4 * 241 + 4}


def test_a_hot_prefix_spreads_and_is_computed_once(cluster):
    gateway = cluster.gateway()
    workers = [cluster.prefill(), cluster.prefill(), *(cluster.decode() for _ in range(3))]
    gateway.wait_to_see(*workers)
    replies = gateway.complete_together([prompt(640) + prompt(5, seed) for seed in range(30)], 100)
    assert sorted(map(cached_tokens, replies)) == [0] + [640] * 29
    spread = Counter(reply["stats"]["decode_worker"] for reply in replies)
    assert len(spread) == 3
    assert max(spread.values()) <= 15


def test_gateways_share_the_index_and_a_restarted_one_rebuilds_it(cluster):
    gateways, workers = [cluster.gateway(), cluster.gateway()], [cluster.decode() for _ in range(3)]
    for gateway in gateways:
        gateway.wait_to_see(*workers)
    prompts = [prompt(100, seed) for seed in range(6)]
    homes = [gateways[0].complete(each, 1)["stats"]["decode_worker"] for each in prompts]
    assert len(set(homes)) == 3

    gateways[0].kill()
    for gateway in (gateways[1], cluster.gateway()):
        gateway.wait_to_see(*workers)
        gateway.wait_for_index()
        replies = [gateway.complete(each, 1) for each in reversed(prompts)]
        assert [reply["stats"]["decode_worker"] for reply in replies] == homes[::-1]
        assert hits(gateway)["local"] == 6 * 96


async def test_a_gateway_that_keeps_a_worker_full_does_not_starve_another(cluster):
    greedy, modest = cluster.gateway(), cluster.gateway()
    decode = cluster.decode("--max-running-requests", 4, fault="dawdles")
    for gateway in (greedy, modest):
        gateway.wait_to_see(decode)
    async with greedy.session() as flood, modest.session() as trickle:
        many = [asyncio.create_task(greedy.post(flood, [seed], 40)) for seed in range(2, 300)]
        await many[0]
        await asyncio.gather(*(modest.post(trickle, [seed], 40) for seed in range(2, 8)))
        assert greedy.ok("/v1/cluster")["waiting"] > 100
        for task in many:
            task.cancel()
    modest.wait_until_idle()


def test_metrics_and_logs_tell_of_requests_and_hold_no_prompt_text(cluster):
    gateway = cluster.gateway()
    prefill, decode = cluster.prefill(), cluster.decode()
    gateway.wait_to_see(prefill, decode)
    text = "confidential " * 10
    reply = gateway.complete(text, 10)
    gateway.complete(text, 10)
    length, cached = reply["usage"]["prompt_tokens"], reply["stats"]["transferred_tokens"]
    assert hits(gateway) == {"local": cached, "computed": 2 * length - cached}
    metrics = gateway.metrics()
    assert metrics["kvrelay_time_to_first_token_seconds_count"] == 2
    assert metrics["kvrelay_queue_seconds_count"] == 2
    assert metrics["kvrelay_token_gap_seconds_count"] == 18
    assert metrics["kvrelay_requests_total", "completed"] == 2
    assert metrics["kvrelay_output_tokens_total"] == 20
    assert metrics["kvrelay_workers", "decode", "ready"] == 1
    assert decode.metrics()["kvrelay_transfer_seconds_count", "handoff"] == 1
    assert gateway.find(f"{reply['id']}: .* outcome=completed")
    assert not any("confidential" in service.log for service in cluster.services)

    prefill.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gateway.complete, prompt(1025), 1)
        wait_for(lambda: gateway.metrics()["kvrelay_decode_kv_use_ratio"] == 65 / 8192, "KV use")
        assert gateway.metrics()["kvrelay_queued_prompt_tokens"] == 1024
        assert gateway.metrics()["kvrelay_decode_queued_prompt_tokens"] == 1
        assert decode.metrics()["kvrelay_pool_use_ratio"] == 65 / 8192
        prefill.send_signal(signal.SIGCONT)
    gateway.wait_until_idle()
    assert gateway.metrics()["kvrelay_queued_prompt_tokens"] == 0
    for service in (gateway, prefill, decode):
        names = (key if isinstance(key, str) else key[0] for key in service.metrics())
        assert all(name.startswith("kvrelay_") for name in names)

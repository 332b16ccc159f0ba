"""Many requests at once."""

import asyncio
import random
from contextlib import suppress

from tests.support.models import prompt
from tests.support.server import GREEDY, cached_tokens, tokens_of


async def test_disconnects_at_random_moments_leave_nothing_behind(server, llama):
    rng = random.Random(0)
    prompts = [prompt(200, index % 20) + prompt(40, index) for index in range(200)]
    in_flight = asyncio.Semaphore(6)

    async def abandon(session, tokens, stream, patience):
        body = {"prompt": tokens, "max_tokens": 1200, "stream": stream} | GREEDY
        async with in_flight:
            with suppress(TimeoutError):
                async with (
                    asyncio.timeout(patience),
                    session.post("/v1/completions", json=body) as r,
                ):
                    await r.read()

    async with server.session() as session:
        await asyncio.gather(
            *(abandon(session, each, rng.random() < 0.5, rng.random() ** 3 / 2) for each in prompts)
        )
    server.wait_until_idle()
    for tokens in prompts[-8:]:
        assert tokens_of(server.complete(tokens, 6)) == llama.greedy(tokens, 6)


def test_more_sequences_than_the_pool_can_grow_equal_their_solo_runs(server, llama):
    prompts = [prompt(30, seed) for seed in range(12)]  # 12 * 230 tokens, in a pool of 1536
    replies = server.complete_together(prompts, 200)
    assert list(map(tokens_of, replies)) == [llama.greedy(each, 200) for each in prompts]
    assert any(reply["stats"]["preemptions"] for reply in replies)
    server.wait_until_idle()


def test_a_cold_prefix_that_arrives_together_is_computed_once(server):
    prompts = [prompt(640, "cold") + prompt(5, seed) for seed in range(16)]
    replies = server.complete_together(prompts, 2)
    assert sorted(map(cached_tokens, replies)) == [0] + [640] * 15
    assert sum(reply["stats"]["transferred_tokens"] for reply in replies) == 640


def test_lpm_reaches_the_best_hit_rate_with_more_prefixes_than_the_pool_holds(server):
    groups, each, prefix = 32, 4, 384  # eight pools' worth
    prompts = [
        prompt(prefix, f"lpm{index % groups}") + prompt(8, index) for index in range(groups * each)
    ]
    random.Random(0).shuffle(prompts)
    hits = sum(map(cached_tokens, server.complete_together(prompts, 4)))
    best = groups * (each - 1) * prefix
    assert 0.97 * best <= hits <= best

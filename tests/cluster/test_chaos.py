"""Seeded requests while workers are killed, paused, drained and added, and Redis is restarted.

CHAOS_SEED and CHAOS_REQUESTS change the run.
"""

import asyncio
import json
import os
import random
import signal
import time
from collections import Counter

import pytest

from tests.support.cluster import Cluster
from tests.support.models import prompt
from tests.support.server import GREEDY, cached_tokens, streamed_tokens

SEED = int(os.environ.get("CHAOS_SEED", 0))
REQUESTS = int(os.environ.get("CHAOS_REQUESTS", 1200))
CONCURRENCY = 24
SETTINGS = {
    "HEARTBEAT_TIMEOUT_SECONDS": 2,
    "DRAIN_TIMEOUT_SECONDS": 1,
    "MAX_TOTAL_TOKENS": 3072,
    "HOST_CACHE_GB": 0.002,
    "LOCAL_PREFILL_TOKENS": 16,
}


def make_request(rng):
    tokens = prompt(400, rng.randrange(40))[: rng.randrange(400)] + prompt(
        rng.randrange(1, 60), rng.random()
    )
    sampled = {"temperature": 1, "seed": rng.randrange(2**32), "repetition_penalty": 1.1}
    body = {"prompt": tokens, "max_tokens": rng.randrange(1, 120)} | GREEDY
    return body | (sampled if rng.random() < 0.6 else {})


async def run_all(gateways, bodies):
    """Each reply's tokens, and its last event."""
    in_flight = asyncio.Semaphore(CONCURRENCY)

    async def run(index, body):
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with (
            in_flight,
            sessions[index % len(sessions)].post("/v1/completions", json=body) as reply,
        ):
            lines = (await reply.text()).split("\n\n")
        assert (reply.status, lines[-2]) == (200, "data: [DONE]"), lines
        events = [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]
        assert "error" not in events[-1], events[-1]
        return streamed_tokens(events), events[-1]

    sessions = [gateway.session() for gateway in gateways]
    try:
        return await asyncio.gather(*(run(*each) for each in enumerate(bodies)))
    finally:
        for session in sessions:
            await session.close()


class Chaos:
    def __init__(self, cluster, rng):
        self.cluster, self.rng, self.done = cluster, rng, Counter()
        self.workers = {"prefill": [], "decode": []}
        self.is_over = False
        for role in (*self.workers, *self.workers):
            self.add(role)

    def run(self):
        while not self.is_over:
            time.sleep(self.rng.uniform(0.5, 2))
            fault = self.rng.choice(
                [self.kill, self.kill, self.pause, self.drain, self.restart_redis]
            )
            role = self.rng.choice(list(self.workers))
            fault(self.workers[role], self.rng.choice(self.workers[role]))
            self.done[fault.__name__] += 1
            while len(self.workers[role]) < self.rng.randint(1, 3):
                self.add(role)

    def add(self, role):
        self.workers[role].append(getattr(self.cluster, role)(fault="dawdles"))
        self.done["add"] += 1

    def kill(self, workers, worker):
        workers.remove(worker)
        worker.kill()

    def drain(self, workers, worker):
        workers.remove(worker)
        worker.find("listens at")
        assert worker.stop() == 0

    def pause(self, workers, worker):
        worker.send_signal(signal.SIGSTOP)
        time.sleep(self.rng.choice([0.5, 3]))  # within the timeout, or past it
        worker.send_signal(signal.SIGCONT)

    def restart_redis(self, *_):
        self.cluster.redis.kill()
        time.sleep(self.rng.uniform(0, 2))
        self.cluster.redis.start()


@pytest.mark.chaos
@pytest.mark.timeout(1800)
async def test_no_request_fails_or_changes_and_no_page_leaks(llama):
    rng = random.Random(SEED)
    bodies = [make_request(rng) for _ in range(REQUESTS)]
    with Cluster(llama.folder) as calm, Cluster(llama.folder, **SETTINGS) as cluster:
        reference = calm.gateway("--disable-radix-cache")
        reference.wait_to_see(calm.decode())
        undisturbed = await run_all([reference], bodies)

        gateways, chaos = [cluster.gateway(), cluster.gateway()], Chaos(cluster, rng)
        for gateway in gateways:
            gateway.wait_to_see(*chaos.workers["prefill"], *chaos.workers["decode"])
        started, faults = time.monotonic(), asyncio.create_task(asyncio.to_thread(chaos.run))
        try:
            disturbed = await run_all(gateways, bodies)
        finally:
            chaos.is_over = True
            await faults
        seconds = time.monotonic() - started

        assert [tokens for tokens, _ in disturbed] == [tokens for tokens, _ in undisturbed]
        for gateway in gateways:
            gateway.wait_to_see(*chaos.workers["prefill"], *chaos.workers["decode"])
            gateway.wait_for_index()  # which first waits until no page is pinned

    lasts = [last for _, last in disturbed]
    hit_rate = sum(map(cached_tokens, lasts)) / sum(len(body["prompt"]) for body in bodies)
    resumes = sum(last["stats"]["resumes"] for last in lasts)
    print(f"\n{REQUESTS} requests in {seconds:.0f} s, through {dict(chaos.done)}")
    print(f"{resumes} resumes, hit rate {hit_rate:.2f}")
    assert resumes
    assert len(chaos.done) == 5

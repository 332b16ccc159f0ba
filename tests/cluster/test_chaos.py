"""Seeded requests while everything goes wrong around them.

Workers are killed, paused, drained and added, gateways are killed, Redis is restarted, another key
floods the cluster, and the weights are swapped back and forth.

CHAOS_SEED and CHAOS_REQUESTS change the run.
"""

import asyncio
import json
import os
import random
import signal
import time
import urllib.request
from collections import Counter

import aiohttp
import pytest

from tests.support.cluster import Cluster
from tests.support.models import prompt
from tests.support.server import GREEDY, cached_tokens, streamed_tokens

SEED = int(os.environ.get("CHAOS_SEED", 0))
REQUESTS = int(os.environ.get("CHAOS_REQUESTS", 1200))
CONCURRENCY = 24
STEADY, FLOOD = ({"Authorization": f"Bearer {key}"} for key in ("steady", "flood"))
SETTINGS = {
    "HEARTBEAT_TIMEOUT_SECONDS": 2,
    "DRAIN_TIMEOUT_SECONDS": 50,  # a stream cannot move to other weights, so it must end
    "MAX_RUNNING_REQUESTS": 16,
    "API_KEY": "steady,flood",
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
    """Returns each reply's tokens, and its last event. `gateways` may change meanwhile."""
    in_flight = asyncio.Semaphore(CONCURRENCY)

    async def run(index, body):
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with in_flight:
            while True:
                gateway = gateways[index % len(gateways)]
                try:
                    async with session.post(f"{gateway.url}/v1/completions", json=body) as reply:
                        lines = (await reply.text()).split("\n\n")
                    break
                except aiohttp.ClientError:  # a client retries, as it must when its gateway dies
                    assert gateway not in gateways
        assert (reply.status, lines[-2]) == (200, "data: [DONE]"), lines
        events = [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]
        assert "error" not in events[-1], events[-1]
        return streamed_tokens(events), events[-1]

    async with aiohttp.ClientSession(headers=STEADY) as session:
        return await asyncio.gather(*(run(*each) for each in enumerate(bodies)))


class Chaos:
    def __init__(self, cluster, rng, models):
        """`models` are by the labels of their weights."""
        self.cluster, self.rng, self.done = cluster, rng, Counter()
        self.models, self.version = models, next(iter(models))
        self.workers = {"prefill": [], "decode": []}
        self.is_over = False
        for role in (*self.workers, *self.workers):
            self.add(role)
        self.gateways = [self.start_gateway(), self.start_gateway()]

    def run(self):
        faults = [self.kill, self.kill, self.kill, self.pause, self.drain, self.restart_redis]
        faults += [self.kill_gateway, self.flood, self.roll_out]
        while not self.is_over:
            for fault in self.rng.sample(faults, len(faults)):
                time.sleep(self.rng.uniform(0.5, 2))
                role = self.rng.choice(list(self.workers))
                fault(self.workers[role], self.rng.choice(self.workers[role]))
                self.done[fault.__name__] += 1
                while len(self.workers[role]) < self.rng.randint(1, 3):
                    self.add(role)

    def add(self, role):
        start, model = getattr(self.cluster, role), self.models[self.version].folder
        self.workers[role].append(
            start("--weight-version", self.version, model=model, fault="dawdles")
        )
        self.done["add"] += 1

    def start_gateway(self):
        gateway = self.cluster.gateway()
        gateway.headers = STEADY
        gateway.wait_to_see(*self.workers["prefill"], *self.workers["decode"])
        return gateway

    def kill_gateway(self, *_):
        doomed = self.gateways[index := self.rng.randrange(2)]
        self.gateways[index] = self.start_gateway()
        doomed.kill()

    def flood(self, *_):
        body = {"prompt": [5], "n": 128, "max_tokens": 2000, "ignore_eos": True, "stream": True}
        url = f"{self.rng.choice(self.gateways).url}/v1/completions"
        with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), FLOOD)):
            time.sleep(3)

    def roll_out(self, *_):
        old = [*self.workers["prefill"], *self.workers["decode"]]
        self.version = next(each for each in self.models if each != self.version)
        for role, workers in self.workers.items():
            workers.clear()
            self.add(role)
        for gateway in self.gateways:
            gateway.wait_to_see(*old, *self.workers["prefill"], *self.workers["decode"])
        for worker in old:
            worker.send_signal(signal.SIGTERM)
        assert [worker.wait() for worker in old] == [0] * len(old)

    def kill(self, workers, worker):
        workers.remove(worker)
        worker.kill()

    def drain(self, workers, worker):
        workers.remove(worker)
        worker.find("listens at")
        worker.send_signal(signal.SIGTERM)
        time.sleep(self.rng.choice([0.2, 1]))
        assert worker.stop() == 0  # at a second signal, what is left resumes elsewhere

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
async def test_no_request_fails_or_changes_and_no_page_leaks(llama, tmp_path):
    rng, models = random.Random(SEED), {"v1": llama, "v2": llama.fine_tuned(tmp_path)}
    bodies, undisturbed = [make_request(rng) for _ in range(REQUESTS)], {}
    for version, model in models.items():
        with Cluster(model.folder) as calm:
            reference = calm.gateway("--disable-radix-cache")
            reference.wait_to_see(calm.decode())
            undisturbed[version] = await run_all([reference], bodies)

    with Cluster(llama.folder, **SETTINGS) as cluster:
        chaos = Chaos(cluster, rng, models)
        started, faults = time.monotonic(), asyncio.create_task(asyncio.to_thread(chaos.run))
        try:
            disturbed = await run_all(chaos.gateways, bodies)
        finally:
            chaos.is_over = True
            await faults
        seconds = time.monotonic() - started

        versions = [last["system_fingerprint"].partition("-")[0] for _, last in disturbed]
        expected = [undisturbed[version][index][0] for index, version in enumerate(versions)]
        assert [tokens for tokens, _ in disturbed] == expected
        for gateway in chaos.gateways:
            gateway.wait_to_see(*chaos.workers["prefill"], *chaos.workers["decode"])
            gateway.wait_for_index()  # which first waits until no page is pinned

    lasts = [last for _, last in disturbed]
    hit_rate = sum(map(cached_tokens, lasts)) / sum(len(body["prompt"]) for body in bodies)
    resumes = sum(last["stats"]["resumes"] for last in lasts)
    print(f"\n{REQUESTS} requests in {seconds:.0f} s, through {dict(chaos.done)}")
    preemptions = sum(last["stats"]["preemptions"] for last in lasts)
    print(f"{resumes} resumes, {preemptions} preemptions, hit rate {hit_rate:.2f}")
    assert resumes
    assert set(versions) == set(models)
    assert len(chaos.done) == 8

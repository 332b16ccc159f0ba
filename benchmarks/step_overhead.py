"""The host's work in a decode step. A GPU stays busy if it fits within the step before.

    python -m benchmarks.step_overhead MODEL [--batch 128] [--context 1024 4096]

The real engine plans, packs, samples, commits and encodes. Only the forward pass is left out, as a
graph's replay costs the host almost nothing. Use a tiny MODEL, whose output head is nearly free.
"""

import argparse
import random
import statistics
import time

import torch
from torch import Tensor

from kvrelay.engine.runner import ModelRunner
from kvrelay.options import GPU_PAGE_SIZE, DecodeOptions, EngineOptions
from kvrelay.protocol.messages import Generate, Message, Pages, Peer, Sampling, encode
from kvrelay.worker.startup import start_runner
from kvrelay_cli.launcher.models import prepare_worker
from kvrelay_decode.engine import DecodeEngine

STEPS = 200


class Encoder:
    def send(self, peer: Peer, message: Message) -> None:
        encode(message)

    def send_pages(self, peer: Peer, message: Pages, data: Tensor) -> None:
        raise NotImplementedError("nobody fetches")


def milliseconds_a_step(runner: ModelRunner, batch: int, context: int, shared: int) -> float:
    engine, rng = DecodeEngine(runner, Encoder(), 30), random.Random(0)
    engine.overlap_scheduling = True
    words = range(runner.config.vocab_size)
    prefixes = [rng.choices(words, k=shared) for _ in range(8)]
    for id in range(batch):
        prompt = prefixes[id % 8] + rng.choices(words, k=context - shared)
        limit = runner.max_length - context
        engine.handle(b"", Generate(id, b"", prompt, context, Sampling(max_tokens=limit)))
    while engine.scheduler.waiting or not all(s.is_streaming for s in engine.scheduler.running):
        engine.step(0)
    times = []
    for _ in range(STEPS):
        started = time.thread_time()
        engine.status()
        engine.step(0)
        times.append(time.thread_time() - started)
    assert len(engine.scheduler.running) == batch
    return 1000 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--context", type=int, nargs="+", default=[1024, 4096])
    args = parser.parse_args()
    longest = max(args.context) + 1024
    options = EngineOptions(
        device="cpu",
        load_format="dummy",
        page_size=GPU_PAGE_SIZE,
        max_total_tokens=args.batch * longest,
        max_running_requests=args.batch,
        max_step_tokens=4096,
    )
    runner = start_runner(prepare_worker("decode", args.model, longest, options, DecodeOptions()))
    hidden = torch.zeros(options.max_step_tokens or 0, runner.config.hidden_size)
    runner.model.forward = lambda *_, **__: hidden  # type: ignore[method-assign]
    runner.capture_graphs(lambda forward: forward)
    for context in args.context:
        for shared in (0, context - 64):
            cost = milliseconds_a_step(runner, args.batch, context, shared)
            print(f"{args.batch} x {context} tokens, {shared} of them shared: {cost:.2f} ms a step")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.inference_mode():
        main()

"""`kvrelay serve` against transformers' `generate`, on CPU in float32, taking turns in one run.

    python -m benchmarks.against_transformers HuggingFaceTB/SmolLM2-135M-Instruct [--repeats 3]

transformers gets prompts of the same lengths, in full batches with no padding, and no HTTP.
"""

import argparse
import asyncio
import contextlib
import io
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import kvrelay
from kvrelay_cli.commands.bench.command import bench
from kvrelay_cli.commands.bench.options import Limits, OutputOptions, RequestOptions, Shape
from kvrelay_cli.commands.bench.results import Result
from kvrelay_cli.remote import RemoteOptions

WORKLOADS = {
    "single": Shape(requests=2, concurrency=1, input_tokens=32, output_tokens=128),
    "ttft": Shape(requests=3, concurrency=1, input_tokens=1024, output_tokens=1),
    "siso": Shape(requests=16, concurrency=8, input_tokens=128, output_tokens=64),
    "prefix": Shape(
        requests=24, concurrency=8, prefixes=3, prefix_tokens=768, input_tokens=16, output_tokens=16
    ),
}


def serve(url: str, shape: Shape, seed: int) -> Result:
    run = bench(
        [], RemoteOptions(url=url), shape, RequestOptions(seed=seed), Limits(), OutputOptions()
    )
    with contextlib.redirect_stdout(io.StringIO()):
        (result,) = asyncio.run(run).results
    assert not result.failed
    return result


def generate(model: Any, shape: Shape) -> float:
    """Returns output tokens a second."""
    assert shape.requests and shape.concurrency and shape.input_tokens and shape.output_tokens
    length, count = (shape.prefix_tokens or 0) + shape.input_tokens, shape.output_tokens
    prompts = torch.randint(300, 30_000, (shape.requests, length))
    started = time.perf_counter()
    for batch in prompts.split(shape.concurrency):
        mask = torch.ones_like(batch)
        model.generate(
            batch, attention_mask=mask, do_sample=False, min_new_tokens=count, max_new_tokens=count
        )
    return shape.requests * count / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    generate(model, Shape(requests=4, concurrency=4, input_tokens=32, output_tokens=8))
    with kvrelay.Runtime(args.model, device="cpu") as server:
        for name in args.workloads:
            shape, ratios = WORKLOADS[name], []
            for seed in range(args.repeats):
                ours, theirs = serve(server.url, shape, seed), generate(model, shape)
                ratios.append(ours.output_tokens_per_second / theirs)
                assert ours.ttft_ms
                print(
                    f"{name}: {ours.output_tokens_per_second:.2f} tokens a second against "
                    f"{theirs:.2f}; first token {ours.ttft_ms.p50:.0f} ms, "
                    f"p99 gap {ours.gap_ms.p99 if ours.gap_ms else 0:.0f} ms, "
                    f"hit rate {ours.hit_rate:.3f}",
                    flush=True,
                )
            print(
                f"{name}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main()

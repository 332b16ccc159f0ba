"""Throughput with eight random LoRA adapters on every projection, beside the base model's.

python -m benchmarks.adapters HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import torch
from safetensors.torch import save_file

import kvrelay
from kvrelay.weights.checkpoint import Checkpoint
from kvrelay.weights.hub import fetch_model

ADAPTERS, RANK = 8, 16
TOKENS = 128  # of each prompt, and of each reply


def save_adapter(base: Checkpoint, folder: Path) -> None:
    tensors = {}
    for name in (each for each in base.names() if each.endswith("_proj.weight")):
        weight = base.peek(name)
        assert weight is not None
        module, (outputs, inputs) = name.removesuffix(".weight"), weight.shape
        for factor, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
            tensors[f"base_model.model.{module}.lora_{factor}.weight"] = torch.randn(shape) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))


async def tokens_per_second(url: str, models: list[str], requests: int) -> float:
    async def ask(model: str) -> None:
        prompt = random.choices(range(100, 1000), k=TOKENS)
        body = {"model": model, "prompt": prompt, "max_tokens": TOKENS, "ignore_eos": True}
        async with http.post("/v1/completions", json=body) as response:
            response.raise_for_status()
            await response.read()

    async with aiohttp.ClientSession(url) as http:
        started = time.perf_counter()
        await asyncio.gather(*(ask(models[at % len(models)]) for at in range(requests)))
        return requests * TOKENS / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, nargs="+", default=[8, 32], help="sent together")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    base = Checkpoint(
        fetch_model(args.model, with_weights=True), torch.device("cpu"), torch.float32
    )
    names = [f"adapter-{at}" for at in range(ADAPTERS)]
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            save_adapter(base, Path(folder, name))
        modules = [f"{name}={folder}/{name}" for name in names]
        with kvrelay.Runtime(args.model, lora_modules=modules) as server:
            print("| Requests | Base, tokens/s | Eight adapters | Share |\n|---|---|---|---|")
            for requests in args.requests:
                runs = [
                    [
                        asyncio.run(tokens_per_second(server.url, x, requests))
                        for x in ([args.model], names)
                    ]
                    for _ in range(args.repeats)
                ]
                plain, adapted = map(statistics.median, zip(*runs, strict=True))
                print(f"| {requests} | {plain:.1f} | {adapted:.1f} | {adapted / plain:.0%} |")


if __name__ == "__main__":
    main()

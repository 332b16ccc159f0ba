"""One API key's time to first token while another floods the server. Prints a Markdown table.

python -m benchmarks.flooding HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import asyncio
import random
import statistics
import time
from typing import Any

import aiohttp

import kvrelay

SLOTS = 16
PROMPT_TOKENS = 32  # of the key that is measured
ENDLESS = {"max_tokens": 4096, "ignore_eos": True}


def tokens(count: int) -> list[int]:
    return random.choices(range(100, 1000), k=count)


async def post(http: aiohttp.ClientSession, key: str, body: dict[str, Any]) -> float:
    started, headers = time.perf_counter(), {"Authorization": f"Bearer {key}"}
    async with http.post("/v1/completions", json=body, headers=headers) as response:
        response.raise_for_status()
        await response.read()
    return time.perf_counter() - started


async def measure(url: str, repeats: int) -> None:
    floods: dict[str, dict[str, Any] | None] = {
        "nothing": None,
        "128 endless choices": {"prompt": tokens(8), "n": 128} | ENDLESS,
        "128 cold prompts of 2,048 tokens": {"prompt": [tokens(2048) for _ in range(128)]},
    }
    print("| The other key sends | First token, ms: median | Slowest |\n|---|---|---|")
    async with aiohttp.ClientSession(url) as http:
        for name, body in floods.items():
            flood = body and asyncio.create_task(post(http, "flood", body))
            times = []
            for _ in range(repeats):
                await asyncio.sleep(random.uniform(0.5, 1))
                probe = {"prompt": tokens(PROMPT_TOKENS), "max_tokens": 1}
                times.append(1000 * await post(http, "steady", probe))
            if flood and not flood.cancel():
                raise SystemExit(f"the flood ended too soon: {flood}")
            print(f"| {name} | {statistics.median(times):,.0f} | {max(times):,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    with kvrelay.Runtime(args.model, api_key="flood,steady", max_running_requests=SLOTS) as server:
        asyncio.run(measure(server.url, args.repeats))


if __name__ == "__main__":
    main()

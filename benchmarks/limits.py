"""What a client that does its worst costs the gateway, and another key. Prints a Markdown table.

python -m benchmarks.limits FOLDER

FOLDER has a real tokenizer, and the config of a tiny model with a context of 131,072 tokens. Its
weights are random, so that tokens come as fast as they would from a GPU.
"""

import argparse
import asyncio
import json
import time
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import psutil  # type: ignore[import-untyped]

import kvrelay
from kvrelay.net.addresses import LOOPBACK
from kvrelay_cli.launcher.process import allow_many_connections

TEXT = "/v1/completions"
SLOW_GRAMMAR = "start: " + " ".join(rf"/(?i)\p{{L}}{n}/" for n in range(10_000))


class Abuse(NamedTuple):
    name: str
    connections: int
    requests: list[bytes]  # which the connections take in turn
    reads: bool = False


def request(path: str, body: dict[str, Any], declared: int | None = None) -> bytes:
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer abuser\r\n"
    return f"{head}Content-Length: {declared or len(data)}\r\n\r\n".encode() + data


def abuses() -> list[Abuse]:
    dense = {"prompt": "a1.b2," * 1_350_000}
    unread = {"prompt": "Hi", "n": 64, "max_tokens": 10**5, "ignore_eos": True, "logprobs": 20}
    scored = {"text": "Hi", "stream": True, "return_logprob": True, "top_logprobs_num": 5}
    scored["sampling_params"] = {"max_new_tokens": 10_000, "ignore_eos": True}
    grammars = [
        request(TEXT, {"prompt": "Hi", "grammar": f'{SLOW_GRAMMAR} "{n}"'}) for n in range(320)
    ]
    return [
        Abuse("3,000 silent connections", 3000, [b""]),
        Abuse("a `/generate` stream with logprobs", 1, [request("/generate", scored)], reads=True),
        Abuse("10 texts of 8 MB", 10, [request(path, dense) for path in (TEXT, "/tokenize")]),
        Abuse("1,000 unfinished uploads of 8 MB", 1000, [request(TEXT, dense, 8_300_000)]),
        Abuse("320 slow grammars", 320, grammars),
        Abuse("10 unread streams, with `n` 64", 10, [request(TEXT, unread | {"stream": True})]),
    ]


async def misbehave(port: int, data: bytes, *, reads: bool) -> None:
    reader, writer = await asyncio.open_connection(LOOPBACK, port)
    try:
        with suppress(ConnectionError):
            for start in range(0, len(data), 2**16):
                writer.write(data[start : start + 2**16])
                await writer.drain()
            while reads and await reader.read(2**20):
                pass
        await asyncio.Future()
    finally:
        writer.transport.abort()


async def measure(url: str, gateway: psutil.Process, abuse: Abuse, seconds: float) -> str:
    port, requests = urlsplit(url).port or 80, abuse.requests
    before, used = gateway.memory_info().rss, sum(gateway.cpu_times()[:2])
    clients = [
        asyncio.create_task(misbehave(port, requests[at % len(requests)], reads=abuse.reads))
        for at in range(abuse.connections)
    ]
    waits: list[float] = []
    peak, end = before, time.perf_counter() + seconds
    async with aiohttp.ClientSession(url, headers={"Authorization": "Bearer other"}) as http:
        while (started := time.perf_counter()) < end:
            body = {"prompt": "Hi", "max_tokens": 1, "regex": f"a{len(waits)}"}
            async with http.post(TEXT, json=body, raise_for_status=True) as response:
                await response.read()
            waits.append(time.perf_counter() - started)
            peak = max(peak, gateway.memory_info().rss)
            await asyncio.sleep(0.1)
    for client in clients:
        client.cancel()
    await asyncio.wait(clients)
    cpu, median = sum(gateway.cpu_times()[:2]) - used, sorted(waits)[len(waits) // 2]
    return (
        f"| {abuse.name} | {(peak - before) >> 20} | {cpu:.1f} | {median:.2f}, {max(waits):.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--seconds", type=float, default=15, help="for each row")
    args = parser.parse_args()
    allow_many_connections()
    options = {"api_key": "abuser,other", "load_format": "dummy", "prefill": 0}
    with kvrelay.Runtime(args.folder, **options) as server:
        children = psutil.Process(server.pid).children()
        (gateway,) = (each for each in children if each.cmdline()[-1] == "gateway")
        print("| One key sends | Growth, MiB | CPU, s | Another's request, s: median, slowest |")
        print("|---|---|---|---|")
        for abuse in abuses():
            print(asyncio.run(measure(server.url, gateway, abuse, args.seconds)), flush=True)


if __name__ == "__main__":
    main()

"""How much one gateway process can stream and admit. Prints a Markdown table.

python -m benchmarks.gateway HuggingFaceTB/SmolLM2-135M-Instruct

The gateway is the real process, and the model gives only its tokenizer. The workers and the clients
are stand-ins in this process. A step gives each stream one token. At first each step waits until
the gateway has begun to write the last, so every token is a write of its own. Then steps come at a
set pace, and a gateway that falls behind puts several chunks in one write. Each prompt is new to
the cache, and evicts another from both workers.

The rate for each second of the gateway's CPU time, that of all its threads and of the kernel's work
for it, suffers less from a busy machine. The rate by the clock needs two free cores.
"""

import argparse
import asyncio
import itertools
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil  # type: ignore[import-untyped]
from tokenizers import Tokenizer

from benchmarks.gateway_peers import POOL_TOKENS, Connection, DecodeStandIn, StandIn
from kvrelay.net.addresses import LOOPBACK
from kvrelay.net.auth import Credentials
from kvrelay.options import GPU_PAGE_SIZE, ClusterOptions, GatewayOptions
from kvrelay.protocol.messages import Fingerprint
from kvrelay_cli.commands.secret import new_secret
from kvrelay_cli.launcher.child import Launch
from kvrelay_cli.launcher.models import prepare_model
from kvrelay_cli.launcher.process import ENVIRONMENT
from kvrelay_gateway.spec import GatewaySpec

PROSE = Path(__file__).parents[1] / "LICENSE"
ADMITTING_CLIENTS = 16


class Rig(NamedTuple):
    gateway: psutil.Process
    port: int
    decode: DecodeStandIn
    tokenizer: Tokenizer

    async def connect(self, count: int, on_events: Callable[[int], None]) -> list[Connection]:
        dial = asyncio.get_running_loop().create_connection
        return [
            (await dial(lambda: Connection(on_events), LOOPBACK, self.port))[1]
            for _ in range(count)
        ]

    async def timed(self, work: Awaitable[object]) -> tuple[float, float]:
        """Seconds by the clock, and of the gateway's CPU."""
        started, used = time.perf_counter(), sum(self.gateway.cpu_times()[:2])
        await work
        return time.perf_counter() - started, sum(self.gateway.cpu_times()[:2]) - used


@asynccontextmanager
async def started(model: str, page_size: int) -> AsyncIterator[Rig]:
    folder, config = prepare_model(model, None, with_weights=False)
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    credentials = Credentials(new_secret())
    http, registry = (socket.create_server((LOOPBACK, 0)) for _ in range(2))
    directory = f"tcp://{LOOPBACK}:{registry.getsockname()[1]}"
    ready, ready_writer = os.pipe()
    spec = GatewaySpec(
        name=model,
        folder=folder,
        model=config,
        options=GatewayOptions(),
        cluster=ClusterOptions(),
        credentials=credentials,
        http_fd=http.fileno(),
        directory_fd=registry.fileno(),
        ready_fd=ready_writer,
    )
    orders, their_end = socket.socketpair()
    process = subprocess.Popen(
        [sys.executable, "-m", "kvrelay_cli.launcher.child", "gateway"],
        stdin=their_end.fileno(),
        stderr=subprocess.DEVNULL,  # it logs a line for each request
        pass_fds=(spec.http_fd, spec.directory_fd, spec.ready_fd),
        env=ENVIRONMENT | os.environ,
    )
    os.close(ready_writer)
    orders.sendall(msgspec.json.encode(Launch("gateway", spec, directory)) + b"\n")

    fingerprint = Fingerprint("none", "none", page_size, config.digest())
    prefill = StandIn("prefill", fingerprint, credentials)
    text = tokenizer.encode(PROSE.read_text()).ids
    decode = DecodeStandIn(fingerprint, credentials, prefill, text)
    workers = [asyncio.create_task(each.run(directory)) for each in (prefill, decode)]
    with http, registry, orders, their_end, process:
        try:
            if not await asyncio.to_thread(os.read, ready, 1):
                raise SystemExit("the gateway did not start; `kvrelay serve` would say why")
            yield Rig(psutil.Process(process.pid), http.getsockname()[1], decode, tokenizer)
        finally:
            process.kill()
            for worker in workers:
                worker.cancel()


async def stream(rig: Rig, streams: int, steps: int, pace: float | None = None) -> str:
    """With a `pace`, in tokens a second, the worker does not wait for the clients."""
    events, wanted, has_read = 0, streams, asyncio.Event()  # `wanted` events let a step begin

    def on_events(count: int) -> None:
        nonlocal events
        events += count
        if events >= wanted:
            has_read.set()

    async def run_steps() -> None:
        nonlocal wanted
        started = time.perf_counter()
        for step in range(steps):
            if pace:
                await asyncio.sleep(started + step * streams / pace - time.perf_counter())
            else:
                await has_read.wait()
            wanted = (step + 1) * streams + 1
            has_read.clear()
            rig.decode.step()
        await asyncio.gather(*ends)

    messages = [{"role": "user", "content": "Go on."}]
    body = msgspec.json.encode({"messages": messages, "stream": True, "max_tokens": steps + 1})
    connections = await rig.connect(streams, on_events)
    ends = [each.post("/v1/chat/completions", body) for each in connections]
    await has_read.wait()
    seconds = await rig.timed(run_steps())
    chunks = events - 2 * streams  # not the first token's, nor [DONE]
    how = f"at {pace:,.0f} tokens a second" if pace else "with a write for each token"
    work = f"{streams} chat streams {how}: {streams * steps / chunks:.2f} tokens a chunk"
    return row(work, "tokens", streams * steps, *seconds)


async def admit(rig: Rig, length: int, requests: int, *, as_text: bool) -> str:
    prose = rig.tokenizer.encode(PROSE.read_text()).ids
    tokens = list(itertools.islice(itertools.cycle(prose), length))
    prompt = msgspec.json.encode(rig.tokenizer.decode(tokens) if as_text else tokens)
    serials = itertools.count()

    async def client(connection: Connection, turns: Iterator[int]) -> None:
        for _ in turns:
            salt = b"%d/%d" % (as_text, next(serials))
            body = b'{"prompt":%b,"cache_salt":"%b","max_tokens":1,"stream":true}' % (prompt, salt)
            await connection.post("/v1/completions", body)

    async def send(count: int) -> None:
        turns = iter(range(count))
        await asyncio.gather(*(client(each, turns) for each in connections))

    connections = await rig.connect(ADMITTING_CLIENTS, lambda _: None)
    await send(min(requests, POOL_TOKENS // length))  # fills the pools
    work = f"{length}-token prompts as {'text' if as_text else 'token ids'}"
    return row(work, "requests", requests, *await rig.timed(send(requests)))


def row(work: str, unit: str, count: int, seconds: float, cpu_seconds: float) -> str:
    return f"| {work} | {unit} | {count / seconds:,.0f} | {count / cpu_seconds:,.0f} |"


async def run(args: argparse.Namespace) -> None:
    async with started(args.model, args.page_size) as rig:
        print("| Work | Counts | A second | A second of the gateway's CPU |\n|---|---|---|---|")
        for streams in args.streams:
            for pace in (None, *args.paces):
                print(await stream(rig, streams, args.tokens // streams, pace), flush=True)
        for form in args.prompts:
            as_text = form == "text"
            print(await admit(rig, args.prompt_tokens, args.requests, as_text=as_text), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="its tokenizer and chat template are used")
    parser.add_argument("--streams", type=int, nargs="*", default=[128, 256])
    parser.add_argument(
        "--paces", type=float, nargs="*", default=[40_000, 200_000], help="tokens a second"
    )
    parser.add_argument("--tokens", type=int, default=256_000, help="streamed in each row")
    parser.add_argument("--prompts", nargs="*", choices=["ids", "text"], default=["ids", "text"])
    parser.add_argument("--prompt-tokens", type=int, default=4096)
    parser.add_argument("--requests", type=int, default=1500, help="admitted in each row")
    parser.add_argument("--page-size", type=int, default=GPU_PAGE_SIZE, help="as on a GPU")
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()

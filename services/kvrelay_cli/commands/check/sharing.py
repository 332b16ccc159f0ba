"""Passes blocks of the device's memory between two processes, as the workers of `serve` do.

This process lends a block, as a worker does its KV. The other gives back its complement, as a
worker does a weight, and exits before that is read.
"""

import asyncio
import subprocess
import sys
from collections.abc import Iterator

import torch

from kvrelay.device import Event
from kvrelay.errors import StartupError
from kvrelay.sharing.blocks import Blocks
from kvrelay.sharing.broker import BrokerClient, DescriptorBroker
from kvrelay_cli.commands.check.results import Finding, Job

BLOCK_BYTES = 3 * 2**20 + 1  # no multiple of what a driver allocates at a time
LENT, GIVEN = "lent", "given"


def exchange_blocks(job: Job) -> Iterator[Finding]:
    device = torch.device(job.read_spec().options.device)

    async def beside_a_broker() -> bool:
        broker = DescriptorBroker()
        broker.start()
        return await asyncio.to_thread(_exchange, broker.address, device)

    is_intact = asyncio.run(beside_a_broker())
    outcome = "came back intact" if is_intact else "did not come back as they were sent"
    yield Finding("round trip", f"{BLOCK_BYTES:,} bytes {outcome}", is_intact)


def _exchange(broker: str, device: torch.device) -> bool:
    blocks = Blocks(BrokerClient(broker), device)
    torch.manual_seed(0)
    contents = torch.randint(256, (BLOCK_BYTES,), dtype=torch.uint8, device=device)
    lent = blocks.lend(LENT, BLOCK_BYTES).copy_(contents)
    Event(device).wait()
    if status := subprocess.call([sys.executable, "-P", "-m", __name__, broker, device.type]):
        raise StartupError(f"the second process failed, with status {status}")
    given = blocks.find(GIVEN, BLOCK_BYTES)
    return given is not None and torch.equal(given, ~contents) and torch.equal(lent, contents)


def _answer(broker: str, device: str) -> None:
    blocks = Blocks(BrokerClient(broker), torch.device(device))
    if (lent := blocks.find(LENT, BLOCK_BYTES)) is None:
        sys.exit("the first process's block cannot be found")
    blocks.give(GIVEN, ~lent)


if __name__ == "__main__":
    _answer(*sys.argv[1:])

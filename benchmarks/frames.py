"""How fast KV goes from one process to another over loopback, as it would between hosts.

    python -m benchmarks.frames [--device cuda] [--gib 8]

The holder keeps one worker's window in flight, and the receiver answers each frame once it is on
its device. No model runs.
"""

import argparse
import asyncio
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.net.sockets import SocketManager
from kvrelay.protocol.messages import (
    Ack,
    EndFetch,
    Lane,
    Message,
    Pages,
    Peer,
    PeerGone,
    Stripe,
)
from kvrelay.transfer.flow_control import frame_bytes
from kvrelay.transfer.transport import KvTransport
from kvrelay.transfer.zmq import LANES

WINDOW_FRAMES = 8


class End:
    def __init__(self, device: torch.device, deliver: Callable[[Peer, Pages], None]) -> None:
        def on_frame(peer: Peer, pages: Pages, _: Tensor | None) -> None:
            loop.call_soon_threadsafe(deliver, peer, pages)

        loop = asyncio.get_running_loop()
        self.inbox: asyncio.Queue[tuple[Peer, Message | PeerGone]] = asyncio.Queue()
        self.sockets = SocketManager(self._receive, threads=LANES)
        self.transport = KvTransport(self.sockets, on_frame, lambda *_: None)
        self.transport.equip(device, None, "", 0)

    def _receive(self, peer: Peer, message: Message | PeerGone, frame: memoryview | None) -> None:
        if isinstance(message, Lane | Stripe):
            self.transport.receive(peer, message, frame)
        else:
            self.inbox.put_nowait((peer, message))


async def receive(device: torch.device, endpoint: str) -> None:
    end = End(device, lambda peer, pages: end.sockets.send(peer, Ack(0, pages.first_page)))
    end.transport.lanes.dial(endpoint)
    for _ in range(WINDOW_FRAMES):
        end.sockets.send(endpoint, Ack(0, 0))
    await end.inbox.get()
    end.sockets.close()


async def hold(device: torch.device, gib: int) -> None:
    end = End(device, lambda *_: None)
    endpoint = end.sockets.listen("127.0.0.1")
    command = "-m", "benchmarks.frames", "--device", device.type, "--receive-from", endpoint
    receiver = await asyncio.create_subprocess_exec(sys.executable, *command)
    size = frame_bytes(device.type)
    data = torch.ones(size, dtype=torch.uint8, device=device)
    frames, warm = gib * 2**30 // size, 3 * WINDOW_FRAMES
    times = []
    for number in range(warm + frames + 1):
        peer, _ = await end.inbox.get()
        times.append(time.perf_counter())
        end.transport.send_pages(peer, Pages(0, number, 1, 0), data)
    rate = frames * size / (times[-1] - times[warm])
    print(f"{rate / 1e9:.2f} GB/s over {LANES} lanes, {device.type} to {device.type}")
    for _ in range(WINDOW_FRAMES):
        await end.inbox.get()
    end.sockets.send(peer, EndFetch(0))
    await receiver.wait()
    end.sockets.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--gib", type=int, default=8)
    parser.add_argument("--receive-from", help=argparse.SUPPRESS)
    args = parser.parse_args()
    endpoint = args.receive_from
    asyncio.run(receive(args.device, endpoint) if endpoint else hold(args.device, args.gib))


if __name__ == "__main__":
    main()

"""The directory that lives inside a gateway: workers announce themselves straight to it.

It only introduces. Whether a worker is alive, and what it holds, the gateway hears from the worker.
"""

import asyncio
from collections.abc import Callable

from kvrelay.protocol.messages import Announce, Message, Peer, PeerGone
from kvrelay.protocol.switchboard import Switchboard

ANNOUNCE_SECONDS = 0.25


async def announce_forever(endpoint: str, worker: Announce) -> None:
    """Repeats the announcement, so that a restarted gateway finds the worker again."""
    switchboard = Switchboard(lambda *_: None)
    try:
        while True:
            switchboard.send(endpoint, worker)
            await asyncio.sleep(ANNOUNCE_SECONDS)
    finally:
        switchboard.close()


async def watch_forever(listening_fd: int, on_worker: Callable[[Announce], None]) -> None:
    """Calls `on_worker` for every announcement, repeats included."""

    def receive(peer: Peer, message: Message | PeerGone, payload: memoryview | None) -> None:
        if isinstance(message, Announce):
            on_worker(message)

    switchboard = Switchboard(receive)
    try:
        switchboard.listen("127.0.0.1", listening_fd)
        await asyncio.Future()
    finally:
        switchboard.close()

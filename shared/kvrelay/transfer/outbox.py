"""Frames of KV for a peer on the same device, which copies them out by itself.

A frame's place is reused once the peer has taken it, or is thought to be gone. In case it is not,
each frame starts with a random stamp, which is wiped before its place can be reused. The peer reads
the stamp last, so a stamp that still stands proves the copy whole.
"""

import bisect
import secrets
from collections import deque

import torch
from torch import Tensor

from kvrelay.protocol.messages import Berth

HEADER_BYTES = 256  # holds the stamp, and keeps what follows aligned


class Outbox:
    """`release` is for any thread; the rest is for the step loop, and is queued on its stream."""

    def __init__(self, block: Tensor) -> None:
        self._block = block
        self._in_use: list[tuple[int, int]] = []  # (start, end), in order
        self._released: deque[Berth] = deque()

    def park(self, data: Tensor) -> Berth | None:
        """None if there is no room."""
        while self._released:
            berth = self._released.popleft()
            _stamp(self._block, berth).zero_()
            self._in_use.remove(_extent(berth))
        berth = Berth(0, data.nbytes, 1 + secrets.randbelow(2**62))
        for start, end in self._in_use:
            if _extent(berth)[1] <= start:
                break
            berth = Berth(end, berth.nbytes, berth.stamp)
        if _extent(berth)[1] > len(self._block):
            return None
        bisect.insort(self._in_use, _extent(berth))
        _stamp(self._block, berth).fill_(berth.stamp)
        _contents(self._block, berth).copy_(data.flatten().view(torch.uint8))
        return berth

    def release(self, berth: Berth) -> None:
        self._released.append(berth)


def take(block: Tensor, berth: Berth) -> Tensor | None:
    """A copy of a frame in another worker's outbox, if it is still there. Waits for the copy."""
    if berth.offset % HEADER_BYTES or _extent(berth)[1] > len(block):
        return None
    data = _contents(block, berth).clone()
    return data if _stamp(block, berth).item() == berth.stamp else None


def _extent(berth: Berth) -> tuple[int, int]:
    return berth.offset, berth.offset + HEADER_BYTES + berth.nbytes + -berth.nbytes % HEADER_BYTES


def _stamp(block: Tensor, berth: Berth) -> Tensor:
    return block[berth.offset : berth.offset + 8].view(torch.int64)


def _contents(block: Tensor, berth: Berth) -> Tensor:
    return block.narrow(0, berth.offset + HEADER_BYTES, berth.nbytes)

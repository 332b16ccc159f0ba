"""The transport between workers on one device: the receiver copies from a staging buffer.

A frame's slot is reused once the peer has taken it, or is thought to be gone. In case it is not,
each frame starts with a random stamp, which is wiped before its slot can be reused. The peer reads
the stamp last, so a stamp that still stands proves the copy whole.
"""

import bisect
import secrets
from collections import deque
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kvrelay.protocol.messages import Slot, StagingAddress
from kvrelay.sharing.blocks import Blocks
from kvrelay.transfer.zmq import Session

HEADER_BYTES = 256  # holds the stamp, and keeps what follows aligned


class StagingBuffer:
    """Any thread may call `release`. The step loop calls `stage`, whose copy is on its stream."""

    def __init__(self, block: Tensor) -> None:
        self._block = block
        self._in_use: list[tuple[int, int]] = []  # (start, end), in order
        self._released: deque[Slot] = deque()

    def stage(self, data: Tensor) -> Slot | None:
        """Copies a frame in, unless there is no room."""
        while self._released:
            slot = self._released.popleft()
            _stamp(self._block, slot).zero_()
            self._in_use.remove(_extent(slot))
        slot = Slot(0, data.nbytes, 1 + secrets.randbelow(2**62))
        for start, end in self._in_use:
            if _extent(slot)[1] <= start:
                break
            slot = Slot(end, slot.nbytes, slot.stamp)
        if _extent(slot)[1] > len(self._block):
            return None
        bisect.insort(self._in_use, _extent(slot))
        _stamp(self._block, slot).fill_(slot.stamp)
        _contents(self._block, slot).copy_(data.flatten().view(torch.uint8))
        return slot

    def release(self, slot: Slot) -> None:
        self._released.append(slot)


class SharedMemory:
    """It holds this worker's staging buffer, and maps those of its peers."""

    def __init__(self, blocks: Blocks, name: str, nbytes: int) -> None:
        self.buffer = StagingBuffer(blocks.lend(name, nbytes))
        self.address = StagingAddress(blocks.place, name, nbytes)
        self._blocks = blocks
        self._peers: WeakKeyDictionary[Session, Tensor | None] = WeakKeyDictionary()

    def write(self, session: Session, data: Tensor) -> Slot | None:
        """Stages a frame, if there is room and the peer is on this device."""
        is_near = session.outbox and session.outbox.place == self.address.place
        return self.buffer.stage(data) if is_near else None

    def read(self, session: Session, slot: Slot) -> Tensor | None:
        if session not in self._peers and (address := session.outbox):
            self._peers[session] = self._blocks.find(address.name, address.nbytes)
        block = self._peers.get(session)
        return None if block is None else take(block, slot)


def take(block: Tensor, slot: Slot) -> Tensor | None:
    """Copies a frame out of another worker's buffer, if it is still there. Waits for the copy."""
    if slot.offset % HEADER_BYTES or _extent(slot)[1] > len(block):
        return None
    data = _contents(block, slot).clone()
    return data if _stamp(block, slot).item() == slot.stamp else None


def _extent(slot: Slot) -> tuple[int, int]:
    return slot.offset, slot.offset + HEADER_BYTES + slot.nbytes + -slot.nbytes % HEADER_BYTES


def _stamp(block: Tensor, slot: Slot) -> Tensor:
    return block[slot.offset : slot.offset + 8].view(torch.int64)


def _contents(block: Tensor, slot: Slot) -> Tensor:
    return block.narrow(0, slot.offset + HEADER_BYTES, slot.nbytes)

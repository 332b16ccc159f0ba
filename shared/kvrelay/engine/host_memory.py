"""The slots of host memory behind `OffloadingCache`, or behind a `SparseCache`.

Copies are queued on the step loop's stream, like every other use of the pool. So nothing waits for
them, and a page or a slot may be reused as soon as its copy has been launched.
"""

import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvrelay.engine.runner import ModelRunner

BATCH_BYTES = 16 * 2**20  # bounds what a copy stages on the device


class HostMemory:
    def __init__(self, runner: ModelRunner, group: int = 0) -> None:
        self._runner, self._group = runner, group
        self._batch = max(1, BATCH_BYTES // runner.group_bytes[group])
        own = runner.config.cache_groups[group]
        self.num_slots = own.shared_pages(runner.capacity.host_pages, runner.page_size)
        shape = self.num_slots, *runner.page_shapes[group]
        self._slots = torch.empty(shape, dtype=runner.pools[group].dtype, device="cpu")
        if runner.device.type == "cuda" and len(self._slots):
            # Pinned in place: torch's pinned allocator would round the size up to a power of two.
            address, size = self._slots.data_ptr(), self._slots.nbytes
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, 0))
            # The finalizer holds the slots, so that they are unregistered before they are freed.
            stream = torch.cuda.current_stream()
            weakref.finalize(self, _unregister, self._slots, stream).atexit = False

    def save(self, pages: Sequence[int], slots: Sequence[int]) -> None:
        for start in range(0, len(pages), self._batch):
            batch = slice(start, start + self._batch)
            data = self._runner.read_pages(pages[batch], self._group)
            for rows, run in _runs(slots[batch]):
                self._slots[run].copy_(data[rows], non_blocking=True)

    def load(self, slots: Sequence[int], pages: Sequence[int]) -> None:
        for start in range(0, len(pages), self._batch):
            batch = slice(start, start + self._batch)
            self._runner.write_pages(pages[batch], self.read(slots[batch]), self._group)

    def read(self, slots: Sequence[int]) -> Tensor:
        """Returns the slots' pages, on the device."""
        data = self._runner.pools[self._group].new_empty(len(slots), *self._slots.shape[1:])
        for rows, run in _runs(slots):
            data[rows].copy_(self._slots[run], non_blocking=True)
        return data


def _unregister(slots: Tensor, stream: torch.cuda.Stream) -> None:
    stream.synchronize()  # copies to or from the slots may still be queued
    torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(slots.data_ptr()))


def _runs(slots: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Yields each run of consecutive slots, as a slice of the list and a slice of the memory."""
    start = 0
    for end in range(1, len(slots) + 1):
        if end == len(slots) or slots[end] != slots[end - 1] + 1:
            yield slice(start, end), slice(slots[start], slots[end - 1] + 1)
            start = end

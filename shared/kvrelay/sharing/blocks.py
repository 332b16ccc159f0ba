"""Named blocks of one device's memory, as tensors of bytes."""

import itertools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from kvrelay.device import Event
from kvrelay.errors import StartupError, cause_of
from kvrelay.sharing import cuda, host
from kvrelay.sharing.broker import BrokerClient

logger = logging.getLogger(__name__)

# The driver, the kernel and torch raise these when they refuse to make or map a block.
SHARING_ERRORS = StartupError, MemoryError, OSError, RuntimeError
MIN_SHARED_BYTES = 2 * 2**20  # a GPU rounds every block up to this
MIN_SHARED_CPU_BYTES = 64 * 2**10
COMPARED_BYTES = 16 * 2**20  # bounds the temporary that a comparison makes


class Blocks:
    def __init__(self, keeper: BrokerClient, device: torch.device) -> None:
        self._broker, self._device = keeper, device
        self._gpu = None
        if device.type == "cuda":
            self._gpu = torch.cuda.current_device() if device.index is None else device.index
        # Workers with the same place can map each other's blocks.
        self.place = f"{keeper.address} {'cpu' if self._gpu is None else _uuid(self._gpu)}"

    def find(self, name: str, nbytes: int) -> Tensor | None:
        """Returns a GPU refuses writes to the result."""
        if (descriptor := self._broker.find(f"{self.place} {nbytes} {name}")) is None:
            return None
        try:
            return self._map(descriptor, nbytes, writable=False)
        finally:
            os.close(descriptor)

    def give(self, name: str, contents: Tensor) -> None:
        """It is filled before anyone can find it, so a death midway leaves nothing half written."""
        with self._created(contents.nbytes) as (descriptor, block):
            if block.is_cpu:
                host.use_huge_pages(block, is_new=True)
            block.copy_(contents)
            Event(self._device).wait()
            self._broker.give(f"{self.place} {contents.nbytes} {name}", descriptor)

    def lend(self, name: str, nbytes: int) -> Tensor:
        """A block for this worker to write, which others can find while it lives."""
        with self._created(nbytes) as (descriptor, block):
            self._broker.lend(f"{self.place} {nbytes} {name}", descriptor)
            return block

    @contextmanager
    def _created(self, nbytes: int) -> Iterator[tuple[int, Tensor]]:
        descriptor = host.create(nbytes) if self._gpu is None else cuda.create(nbytes, self._gpu)
        try:
            yield descriptor, self._map(descriptor, nbytes, writable=True)
        finally:
            os.close(descriptor)

    def _map(self, descriptor: int, nbytes: int, *, writable: bool) -> Tensor:
        if self._gpu is None:
            return host.map_block(descriptor, nbytes)
        torch.cuda.current_stream().query()  # gives this thread the device's context
        mapping = cuda.Mapping(descriptor, nbytes, self._gpu, writable=writable)
        return torch.as_tensor(mapping, device=torch.device("cuda", self._gpu))


class SharedWeights:
    """Swaps each tensor that a worker loads for the copy that all workers on the device read.

    If sharing fails, it warns once, and the worker keeps its own copy of the remaining tensors.
    """

    def __init__(self, blocks: Blocks) -> None:
        self.nbytes = 0  # of the tensors that were swapped
        self._blocks = blocks
        self._numbers = itertools.count()
        self._has_failed = False
        # On CPU all the ranks are on one device, and each has its own part of the weights.
        self._rank = dist.get_rank() if dist.is_initialized() else 0

    def keep(self, tensor: Tensor) -> Tensor:
        name = f"weight {next(self._numbers)} of rank {self._rank}"
        least = MIN_SHARED_BYTES if tensor.is_cuda else MIN_SHARED_CPU_BYTES
        if self._has_failed or tensor.nbytes < least or not tensor.is_contiguous():
            return tensor
        own = tensor.flatten().view(torch.uint8)
        try:
            shared = self._find_or_give(name, own)
        except SHARING_ERRORS as error:
            self._has_failed = True
            logger.warning(
                "this worker keeps its own copy of the weights, since sharing them failed: %s; "
                "--no-share-memory silences this",
                cause_of(error),
            )
            return tensor
        # They differ if the files have changed since the first worker read them.
        if shared is None or not _same_bytes(shared, own):
            return tensor
        self.nbytes += own.nbytes
        return shared.view(tensor.dtype).view(tensor.shape)

    def _find_or_give(self, name: str, own: Tensor) -> Tensor | None:
        if own.is_cuda:  # neither a block nor another worker can use what torch has cached
            torch.cuda.empty_cache()
        if (shared := self._blocks.find(name, own.nbytes)) is not None:
            return shared
        self._blocks.give(name, own)
        return self._blocks.find(name, own.nbytes)


def _same_bytes(shared: Tensor, own: Tensor) -> bool:
    """Both are [bytes]. torch compares an element at a time, so wider elements are faster."""
    is_aligned = not any(size % 8 for size in (own.nbytes, own.storage_offset(), own.data_ptr()))
    word = torch.int64 if is_aligned else torch.uint8
    slices = zip(shared.split(COMPARED_BYTES), own.split(COMPARED_BYTES), strict=True)
    return all(torch.equal(theirs.view(word), ours.view(word)) for theirs, ours in slices)


def _uuid(gpu: int) -> str:
    return str(torch.cuda.get_device_properties(gpu).uuid)

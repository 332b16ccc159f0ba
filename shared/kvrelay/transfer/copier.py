"""Moves frames of KV between the device and the host, off the step loop.

On a GPU the copies go through pinned memory on a side stream, so that they overlap the model.
On CPU a frame is the tensor's own memory.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from kvrelay.engine.device import Fence

logger = logging.getLogger(__name__)


class Copier:
    """Has one thread, so frames keep their order. Callbacks run on that thread."""

    def __init__(self, device: torch.device) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="copier")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def to_frame(self, data: Tensor, then: Callable[[memoryview], None]) -> None:
        """Call it from the thread whose stream produces `data`."""
        written = Fence(data.device)

        def copy() -> None:
            host = data
            if self._stream:
                written.wait()
                with torch.cuda.stream(self._stream):
                    host = data.to("cpu", non_blocking=True)
                self._stream.synchronize()
            then(host.flatten().view(torch.uint8).numpy().data)

        self._thread.submit(copy).add_done_callback(_log_failure)

    def to_device(self, frame: memoryview, then: Callable[[Tensor], None]) -> None:
        """Gives `then` the frame's bytes, ready for the default stream to read."""

        def copy() -> None:
            # A fresh buffer is aligned for any dtype, which ZeroMQ's is not.
            data = torch.empty(len(frame), dtype=torch.uint8, pin_memory=bool(self._stream))
            data.numpy()[:] = frame
            if self._stream:
                with torch.cuda.stream(self._stream):
                    data = data.to(self._stream.device, non_blocking=True)
                self._stream.synchronize()
                # Or the allocator could reuse it while the step loop's scatter is still queued.
                data.record_stream(torch.cuda.default_stream(data.device))
            then(data)

        self._thread.submit(copy).add_done_callback(_log_failure)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _log_failure(copy: Future[None]) -> None:
    """The fetch then misses a frame, and its receiver computes the pages instead."""
    if not copy.cancelled() and (error := copy.exception()):
        logger.error("could not copy a frame of KV", exc_info=error)

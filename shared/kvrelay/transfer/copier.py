"""Moves frames of KV between the device and the host, off the step loop.

On a GPU the copies go through pinned memory on a side stream, so that they overlap the model.
On CPU a frame is the tensor's own memory.
"""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from kvrelay.device import Event

logger = logging.getLogger(__name__)


def _ignore() -> None:
    """A failure is logged in any case."""


class Copier:
    """Has one thread each way, so frames keep their order. Callbacks run on that thread.

    If a copy raises, its `on_failure` is called in place of `then`.
    """

    def __init__(self, device: torch.device) -> None:
        self._outward, self._inward = _Way(device), _Way(device)

    def to_frame(
        self,
        data: Tensor,
        then: Callable[[memoryview], None],
        on_failure: Callable[[], None] = _ignore,
    ) -> None:
        """Call it from the thread whose stream produces `data`."""

        def copy() -> None:
            host = data.to("cpu", non_blocking=True)
            Event(data.device).wait()
            then(host.flatten().view(torch.uint8).numpy().data)

        self.when_written(copy, on_failure)

    def when_written(
        self, then: Callable[[], None], on_failure: Callable[[], None] = _ignore
    ) -> None:
        """Calls `then` once all that the calling thread has queued on the device is done."""
        written = Event(self._outward.device)

        def wait() -> None:
            written.wait()
            then()

        self._outward.submit(wait, on_failure)

    def to_device(
        self,
        frame: memoryview | Sequence[memoryview],
        then: Callable[[Tensor], None],
        on_failure: Callable[[], None] = _ignore,
    ) -> None:
        """Gives `then` the bytes of a frame, or of its stripes in a row."""
        stripes, device = [frame] if isinstance(frame, memoryview) else frame, self._inward.device

        def join() -> Tensor:
            # A fresh buffer is aligned for any dtype, which ZeroMQ's is not.
            size, is_pinned = sum(map(len, stripes)), device.type == "cuda"
            data, start = torch.empty(size, dtype=torch.uint8, pin_memory=is_pinned), 0
            for stripe in stripes:
                data.numpy()[start : start + len(stripe)] = stripe
                start += len(stripe)
            return data.to(device, non_blocking=True)

        self.bring_in(join, lambda data: on_failure() if data is None else then(data))

    def bring_in(
        self, read: Callable[[], Tensor | None], then: Callable[[Tensor | None], None]
    ) -> None:
        """Gives `then` what `read` puts on the device, ready for the default stream.

        If `read` raises, `then` gets None.
        """

        def copy() -> None:
            data = read()
            if data is not None and data.is_cuda:
                Event(data.device).wait()
                # Or the allocator could reuse it while the step loop's scatter is still queued.
                data.record_stream(torch.cuda.default_stream(data.device))
            then(data)

        self._inward.submit(copy, lambda: then(None))

    def close(self) -> None:
        for way in (self._outward, self._inward):
            way.thread.shutdown(cancel_futures=True)


class _Way:
    """A thread with a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.thread = ThreadPoolExecutor(1, "copier", initializer=self._take_stream)

    def submit(self, job: Callable[[], None], on_failure: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except Exception:
                logger.exception("could not copy a frame of KV")
                on_failure()

        self.thread.submit(run)

    def _take_stream(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream(self.device))

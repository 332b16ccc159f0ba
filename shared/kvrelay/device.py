"""Copies between host and device that never make the step loop wait."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor


def stage(values: NDArray[Any], device: torch.device) -> Tensor:
    """A host tensor that `device` can read without blocking the host."""
    tensor = torch.from_numpy(values)
    # torch recycles pinned memory only after the copies that were queued from it have run.
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, dtype: DTypeLike, device: torch.device) -> Tensor:
    return stage(np.array(values, dtype=dtype), device).to(device, non_blocking=True)


class Event:
    """Marks the work that has been queued on the current stream so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()


class AsyncHostCopy:
    """Copies that are queued behind the current stream's work now, and read later."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._fence = Event(tensors[0].device)

    def wait(self) -> list[Any]:
        """Returns each tensor, as lists."""
        self._fence.wait()
        return [copy.tolist() for copy in self._copies]

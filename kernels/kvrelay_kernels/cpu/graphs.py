"""Records a forward pass as a list of kernel calls, which C then replays, as CUDA does a graph.

Each product pushes the interpreter out of the caches, so in a small step the Python between the
kernels would cost a fifth of the time.
"""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvrelay_kernels.cpu.library import CallStruct, encode_call, native, recorder

# These torch functions neither read nor write a tensor's elements, if they return no copy.
_QUERIES = {"__get__", "__len__", "dim", "stride", "is_contiguous", "data_ptr"}
_VIEWS = {"__getitem__", "unbind", "view", "flatten", "movedim", "int", "float"}
_ALLOCATIONS = {"new_empty", "empty_like"}


class NotRecordableError(Exception):
    """The forward pass computes something outside the kernels, which a replay would leave out."""


def capture(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Runs no kernel. Every tensor that `forward` reads must stay in place while the result lives.

    Raises NotRecordableError.
    """
    recording = _Recording()
    token = recorder.set(recording)
    try:
        with recording:
            output = forward()
    finally:
        recorder.reset(token)
    calls = (CallStruct * len(recording.calls))(*(encode_call(*each) for each in recording.calls))

    def replay() -> Tensor:
        # Naming `recording` keeps alive the buffers and structs that the calls point to.
        if not native().replay(torch.get_num_threads(), len(recording.calls), calls):
            raise IndexError("a token is outside the vocabulary")
        return output

    return replay


class _Recording(TorchFunctionMode):
    """Stands in for the library, and sees every torch function that is called meanwhile."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, tuple[Any, ...]]] = []
        self._buffers: dict[int, list[tuple[Tensor, weakref.ref[Any]]]] = defaultdict(list)

    def __getattr__(self, op: str) -> Callable[..., bool]:
        def record(_threads: int, *arguments: Any) -> bool:
            self.calls.append((op, arguments))
            return True

        return record

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name not in _QUERIES | _VIEWS | _ALLOCATIONS:
            raise NotRecordableError(f"it calls torch's {name}")
        result = func(*args, **kwargs or {})
        if name in _ALLOCATIONS:
            return self._lasting(result)
        if isinstance(result, Tensor) and result.untyped_storage() is not args[0].untyped_storage():
            raise NotRecordableError(f"torch's {name} makes a copy")
        return result

    def _lasting(self, fresh: Tensor) -> Tensor:
        """Returns a tensor like `fresh` in memory that outlives it, and that later ones reuse."""
        buffers = self._buffers[fresh.nbytes]
        index = next((at for at, (_, user) in enumerate(buffers) if user() is None), None)
        memory = fresh if index is None else buffers.pop(index)[0]
        # torch holds `user` for as long as any view of the result lives.
        user = (ctypes.c_char * memory.nbytes).from_address(memory.data_ptr())
        buffers.append((memory, weakref.ref(user)))
        return torch.frombuffer(user, dtype=fresh.dtype).view(fresh.shape)

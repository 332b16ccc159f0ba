"""GPU memory as a file descriptor, through the driver's virtual memory calls.

torch's own IPC handles die with the process that made them. These do not.
"""

import ctypes
import weakref
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

from kvrelay.errors import StartupError

# Values of cuda.h's enums.
_PINNED = _FILE_DESCRIPTOR = _ON_DEVICE = 1
_READ, _READ_WRITE = 1, 3
_RECOMMENDED_GRANULARITY = 1
_NO_FLAGS = c_uint64(0)


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _Properties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("windows_only", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


def create(nbytes: int, gpu: int) -> int:
    """Returns the descriptor of a new block."""
    handle, descriptor = c_uint64(), c_int()
    _call("cuMemCreate", byref(handle), _rounded(nbytes, gpu), byref(_properties(gpu)), _NO_FLAGS)
    try:
        _call(
            "cuMemExportToShareableHandle", byref(descriptor), handle, _FILE_DESCRIPTOR, _NO_FLAGS
        )
    finally:
        _call("cuMemRelease", handle)
    return descriptor.value


class Mapping:
    """A block in this process, until the last reference is dropped. torch can wrap it."""

    def __init__(self, descriptor: int, nbytes: int, gpu: int, *, writable: bool) -> None:
        handle, address, size = c_uint64(), c_uint64(), _rounded(nbytes, gpu)
        access = _Access(_Location(_ON_DEVICE, gpu), _READ_WRITE if writable else _READ)
        _call(
            "cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), _FILE_DESCRIPTOR
        )
        try:
            _call("cuMemAddressReserve", byref(address), size, c_size_t(0), c_uint64(0), _NO_FLAGS)
            _call("cuMemMap", address, size, c_size_t(0), handle, _NO_FLAGS)
        finally:  # a worker goes on after a failure, and then needs the block's memory back
            _call("cuMemRelease", handle)
        weakref.finalize(self, _unmap, address, size).atexit = False
        _call("cuMemSetAccess", address, size, byref(access), c_size_t(1))
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address.value, False),  # torch refuses an array that says it is read-only
            "version": 2,
        }


def _unmap(address: c_uint64, size: c_size_t) -> None:
    _call("cuMemUnmap", address, size)
    _call("cuMemAddressFree", address, size)


def _properties(gpu: int) -> _Properties:
    return _Properties(_PINNED, _FILE_DESCRIPTOR, _Location(_ON_DEVICE, gpu))


def _rounded(nbytes: int, gpu: int) -> c_size_t:
    unit, properties = c_size_t(), byref(_properties(gpu))
    _call("cuMemGetAllocationGranularity", byref(unit), properties, _RECOMMENDED_GRANULARITY)
    return c_size_t(nbytes + -nbytes % unit.value)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = c_char_p()
        _driver().cuGetErrorName(status, byref(name))
        error = (name.value or b"an unknown error").decode()
        if error == "CUDA_ERROR_OUT_OF_MEMORY":
            raise MemoryError(error)
        raise StartupError(
            f"workers cannot share this GPU's memory ({function} gave {error}); "
            "--no-share-memory does without"
        )

"""Host memory as a file descriptor, and the mapping of weights in huge pages.

A step reads every weight once, so with small pages each 4 KiB costs a walk of the page tables. In a
virtual machine, those walks can take a third of the step.
"""

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_long, c_size_t, c_ssize_t

import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2 * 2**20
# These are Linux's values, which Python's own modules may lack.
_MFD_CLOEXEC, _MAP_FIXED, _MADV_COLLAPSE = 1, 0x10, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = c_size_t, c_size_t, c_int, c_int, c_int, c_long
_libc.mmap.restype = c_ssize_t
_libc.munmap.argtypes = c_size_t, c_size_t
_libc.madvise.argtypes = c_size_t, c_size_t, c_int


def create(nbytes: int) -> int:
    """Returns the descriptor of a new block, which the size of /dev/shm does not limit."""
    # conda-forge's Python has no os.memfd_create.
    descriptor = _checked("memfd_create", b"kvrelay", _MFD_CLOEXEC)
    os.ftruncate(descriptor, _rounded(nbytes))
    return descriptor


def map_block(descriptor: int | None, nbytes: int) -> Tensor:
    """Returns `[nbytes]` of uint8. With no descriptor, the memory is new and private.

    Unlike Python's mmap, it keeps no descriptor open, and can begin on a huge page's boundary.
    """
    size, private = _rounded(nbytes), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    room = _checked("mmap", 0, size + HUGE_PAGE_BYTES, 0, private, -1, 0)
    start = room + -room % HUGE_PAGE_BYTES
    memory = (ctypes.c_char * nbytes).from_address(start)
    weakref.finalize(memory, _libc.munmap, room, size + HUGE_PAGE_BYTES).atexit = False
    flags, file = (private, -1) if descriptor is None else (mmap.MAP_SHARED, descriptor)
    _checked("mmap", start, size, mmap.PROT_READ | mmap.PROT_WRITE, flags | _MAP_FIXED, file, 0)
    return torch.frombuffer(memory, dtype=torch.uint8)


def use_huge_pages(block: Tensor, *, is_new: bool) -> None:
    """Asks for huge pages, which Linux 6.1 and later gives if it has them to spare."""
    if is_new:
        block[::HUGE_PAGE_BYTES] = 0  # Linux makes no huge page where there is no page at all
    _libc.madvise(block.data_ptr(), _rounded(block.nbytes), _MADV_COLLAPSE)


def copy_to_huge_pages(tensor: Tensor) -> Tensor:
    if _rounded(tensor.nbytes) < HUGE_PAGE_BYTES:
        return tensor
    block = map_block(None, tensor.nbytes)
    use_huge_pages(block, is_new=True)
    return block.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _rounded(nbytes: int) -> int:
    """Completes a last huge page that is more than half full."""
    spare = -nbytes % HUGE_PAGE_BYTES
    return nbytes + spare if spare < HUGE_PAGE_BYTES // 2 else nbytes


def _checked(function: str, *arguments: object) -> int:
    result: int = getattr(_libc, function)(*arguments)
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result

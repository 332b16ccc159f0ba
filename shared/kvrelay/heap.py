"""Keeps the garbage collector away from what a service loads at its start, and keeps for life."""

import ctypes
import gc
import platform


def begin_loading() -> None:
    """Collections take a quarter of the time of importing torch and transformers."""
    gc.disable()


def end_loading() -> None:
    """A full collection would otherwise walk everything that was loaded, and stall streams."""
    gc.freeze()
    gc.enable()
    # glibc keeps the memory that loading has freed, which can be as large as the weights.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

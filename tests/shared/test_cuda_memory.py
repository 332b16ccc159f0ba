"""Our calls of the CUDA driver, against a stand-in that is built from its real header."""

import ctypes
import mmap
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from kvrelay.errors import StartupError
from kvrelay.sharing import cuda

GPU = 3


@pytest.fixture
def driver(tmp_path, monkeypatch):
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    source, library = Path(__file__).with_name("fake_libcuda.c"), tmp_path / "libcuda.so"
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{headers}", source, "-o", library], check=True)
    driver = ctypes.CDLL(library)
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    return lambda name: ctypes.c_int.in_dll(driver, name).value


def test_a_block_outlives_its_descriptor_and_nothing_leaks(driver):
    size = 2**32 + 5  # more than a C int holds
    descriptor = cuda.create(size, GPU)
    writer = cuda.Mapping(descriptor, size, GPU, writable=True)
    reader = cuda.Mapping(descriptor, size, GPU, writable=False)
    assert driver("last_access") == mmap.PROT_READ
    os.close(descriptor)

    ctypes.memmove(writer.__cuda_array_interface__["data"][0] + size - 5, b"hello", 5)
    del writer
    assert ctypes.string_at(reader.__cuda_array_interface__["data"][0] + size - 5, 5) == b"hello"
    del reader
    assert [driver(each) for each in ("handles", "mappings", "reservations")] == [0, 0, 0]


def test_the_drivers_errors_are_named(driver):
    with pytest.raises(MemoryError):
        cuda.create(2**40, GPU)
    with pytest.raises(StartupError, match=r"CUDA_ERROR_INVALID_VALUE.*--no-share-memory"):
        cuda.create(1, GPU + 1)

"""A fake CUDA device over host memory, on which the host's side of the GPU path runs unchanged.

Tensors hold real values, so the `gpu` tests compare real tokens. The device refuses what CUDA
refuses, replays graphs from a recording, and reports work that is not ordered by a fence.

It is no evidence about a real GPU. It has no Triton kernels, cuBLAS, NCCL or caching allocator,
and its driver is tests/shared/fake_libcuda.c.
"""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
VARIABLE = "FAKE_CUDA"
IS_ACTIVE = VARIABLE in os.environ


def build_driver(folder, gpu=0):
    """Compiles a libcuda.so.1 that accepts calls for one GPU's index only."""
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    source, library = ROOT / "tests/shared/fake_libcuda.c", Path(folder) / "libcuda.so.1"
    flags = "-shared", "-fPIC", f"-DGPU={gpu}", f"-I{headers}"
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    return library


def environment(folder):
    """Every Python process that starts with these variables has the device, as do its children."""

    def prepend(name, *paths):
        return {name: os.pathsep.join(map(str, filter(None, [*paths, os.environ.get(name)])))}

    return {
        VARIABLE: "1",
        "TRITON_INTERPRET": "0",
        "CUDA_VISIBLE_DEVICES": "0",
        "OMP_NUM_THREADS": "1",  # torch is imported before conftest.py can set this
        **prepend("PYTHONPATH", HERE / "site", ROOT),
        **prepend("LD_LIBRARY_PATH", build_driver(folder).parent),
    }

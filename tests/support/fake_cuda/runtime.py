"""Puts the fake device behind `torch.cuda`, for every thread of this process."""

import threading
from types import SimpleNamespace

import torch

import kvrelay_kernels
from kvrelay.engine import graphs as step_graphs
from tests.support.fake_cuda import graphs, streams
from tests.support.fake_cuda.kernels import FakeTritonOps
from tests.support.fake_cuda.tensors import Operators, PythonCalls

CARD = SimpleNamespace(
    name="Fake GPU",
    uuid="fake",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 * 2**30,
    shared_memory_per_block_optin=227 * 2**10,
)
BUCKETS = 4, 64  # capturing all of the engine's would take seconds for each runner
ALREADY_REGISTERED, NOT_REGISTERED = 712, 713  # values of cudaError_t


class HostRegistry:
    """The part of `torch.cuda.cudart()` that pins host memory."""

    def __init__(self):
        self.sizes = {}

    def cudaHostRegister(self, address, size, flags):
        if any(start - size < address < start + length for start, length in self.sizes.items()):
            return ALREADY_REGISTERED
        self.sizes[address] = size
        return 0

    def cudaHostUnregister(self, address):
        return 0 if self.sizes.pop(address, None) else NOT_REGISTERED


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def _check_error(status):
    if status:
        raise RuntimeError(f"CUDA error {status}")


def _cuda_api():
    registry = HostRegistry()
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": lambda device=None: CARD,
        "get_device_name": lambda device=None: CARD.name,
        "get_device_capability": lambda device=None: (CARD.major, CARD.minor),
        "mem_get_info": lambda device=None: (CARD.total_memory, CARD.total_memory),
        "cudart": lambda: registry,
        "check_error": _check_error,
        "Stream": streams.Stream,
        "current_stream": streams.current_stream,
        "default_stream": lambda device=None: streams.DEFAULT_STREAM,
        "set_stream": streams.set_stream,
        "synchronize": lambda device=None: streams.current_stream().synchronize(),
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: streams.thread.capture is not None,
    }


def install():
    vars(torch.cuda).update(_cuda_api())
    torch.cuda.memory._cuda_endAllocateToPool = lambda device, pool: None
    torch.Generator = Generator
    torch.Tensor.record_stream = lambda tensor, stream: None  # no allocator reuses memory here

    step_graphs.BUCKETS = BUCKETS
    load, fake = kvrelay_kernels.load_kernels, FakeTritonOps()
    kvrelay_kernels.load_kernels = lambda backend: fake if backend == "triton" else load(backend)

    # torch keeps its modes for each thread, so a new thread has to enter them for itself.
    start = threading.Thread.start

    def start_with_modes(thread):
        run = thread.run

        def run_with_modes():
            with PythonCalls(), Operators():
                run()

        thread.run = run_with_modes
        start(thread)

    threading.Thread.start = start_with_modes
    PythonCalls().__enter__()
    Operators().__enter__()

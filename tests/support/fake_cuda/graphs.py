"""CUDA graphs, as recordings of kernels with the buffers and the numbers that they were given.

As on a GPU, a replay runs no Python of the captured function. It reads the same buffers, whatever
names now refer to, and writes the same outputs.
"""

from contextlib import contextmanager

import torch

from tests.support.fake_cuda import streams
from tests.support.fake_cuda.tensors import on_the_host, tensors_in


class CUDAGraph:
    def __init__(self):
        self.is_invalid = False
        self._kernels, self._reads, self._writes = [], [], []

    def record(self, run, result, reads, writes):
        self._kernels.append((run, tensors_in(result)))
        self._reads += reads
        self._writes += writes

    def replay(self):
        streams.forbid_in_capture("a replay")
        streams.launch("a graph", self._reads, self._writes)
        with on_the_host(), torch.inference_mode():
            for run, outputs in self._kernels:
                for output, value in zip(outputs, tensors_in(run()), strict=True):
                    if output is not value:
                        output.copy_(value)

    def __del__(self):
        if capture := streams.thread.capture:  # destroying a graph is not permitted either
            capture.is_invalid = True


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    streams.current_stream().synchronize()
    streams.thread.capture = cuda_graph
    try:
        yield
    finally:
        streams.thread.capture = None
    if cuda_graph.is_invalid:
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

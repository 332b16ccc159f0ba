"""What surrounds a capture of CUDA graphs, with torch's capture itself replaced."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from kvrelay.engine.graphs import CaptureError, cuda_capture
from kvrelay.engine.tensor_parallel import group
from kvrelay.worker import startup
from tests.support.engines import Pair
from tests.support.models import prompt


@pytest.fixture
def cuda(monkeypatch):
    cuda = Mock(graph=lambda *_, **__: nullcontext())
    for name in ("graph", "graph_pool_handle", "CUDAGraph", "current_stream", "set_stream"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    return cuda


def test_garbage_is_collected_before_a_capture_and_never_during_it(cuda):
    class OldGraph:
        pass

    old = OldGraph()
    old.cycle, reference, seen = old, weakref.ref(old), []
    del old
    cuda_capture()(lambda: seen.append((reference(), gc.isenabled())))
    assert seen == [(None, True), (None, False)]
    assert gc.isenabled()


def test_a_failed_capture_restores_the_stream_and_the_collector(cuda):
    with pytest.raises(CaptureError, match="not permitted"):
        cuda_capture()(Mock(side_effect=[None, RuntimeError("operation not permitted")]))
    cuda.set_stream.assert_called_once_with(cuda.current_stream())
    assert gc.isenabled()


def test_a_worker_warns_and_serves_without_graphs(llama, monkeypatch, caplog):
    pair = Pair(llama.folder)
    capture = Mock(side_effect=[Mock(), CaptureError("out of graph memory\nSearch for it")])
    monkeypatch.setattr(startup, "cuda_capture", lambda: capture)
    startup._capture_graphs(pair.decode.runner)
    assert "out of graph memory; --no-cuda-graphs silences this" in caplog.text
    assert pair.tokens(pair.generate(prompt(20), 5)) == llama.greedy(prompt(20), 5)


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_all_ranks_give_up_at_the_same_capture(monkeypatch, failing_rank):
    barrier, terms = threading.Barrier(2, timeout=30), {}

    def all_reduce(x):
        terms[threading.get_ident()] = x
        barrier.wait()
        total = sum(terms.values())
        barrier.wait()
        return total

    def run_rank(rank):
        outcomes = ["first", CaptureError() if rank == failing_rank else "second"]
        capture = group.on_every_rank(Mock(side_effect=outcomes), torch.device("cpu"))
        first = capture(Mock())
        with pytest.raises(CaptureError):
            capture(Mock())
        return first

    monkeypatch.setattr(group, "all_reduce", all_reduce)
    with ThreadPoolExecutor(2) as ranks:
        assert list(ranks.map(run_rank, (0, 1))) == ["first", "first"]

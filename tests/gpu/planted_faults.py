"""Each test plants a fault that the fake device must catch.

test_fake_device.py runs this file on that device. On a GPU some of them would be undefined.
"""

import gc
import threading

import msgspec
import pytest
import torch

from kvrelay import device
from kvrelay.engine.graphs import CaptureError, cuda_capture
from kvrelay.options import EngineOptions
from kvrelay.transfer.copier import Copier
from kvrelay_cli.commands.check.graphs import compare_with_eager
from kvrelay_cli.commands.check.results import Job
from kvrelay_kernels.batch import Span
from tests.support.engines import make_runner, make_spec
from tests.support.fake_cuda.streams import RaceError

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


@pytest.fixture
def runner(llama):
    return make_runner(llama.folder, device="cuda", cuda_graphs=False, max_step_tokens=4)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x + torch.tensor([1.0], device="cuda"),
        lambda x: device.Event(CUDA).wait(),
    ],
)
def test_a_sync_in_a_capture(fault):
    x = torch.ones(3, device="cuda")
    with pytest.raises(CaptureError, match="not permitted when a stream is capturing"):
        cuda_capture()(lambda: fault(x))


def test_a_graph_that_is_collected_in_a_capture():
    cycle = [torch.cuda.CUDAGraph()]
    cycle.append(cycle)
    with pytest.raises(RuntimeError, match="during capture"):  # noqa: SIM117
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            del cycle
            gc.collect()


def test_a_host_tensor(runner, monkeypatch):
    with pytest.raises(RuntimeError, match="found cuda:0 and cpu"):
        runner.run([Span([5], 0, [0])]) + torch.ones(1)
    monkeypatch.setattr("kvrelay.engine.runner.upload", lambda pages, *_: torch.tensor(pages))
    with pytest.raises(ValueError, match=r"gather_pages.*cpu tensor"):
        runner.read_pages([0])


def test_a_stale_graph_input(runner):
    eager = {token: runner.run([Span([token], 0, [0])]).clone() for token in (5, 6, 7)}
    runner.capture_graphs(cuda_capture())
    for token in (5, 6):
        torch.testing.assert_close(runner.run([Span([token], 0, [0])]), eager[token])
    runner._graphs.packed = runner._graphs.packed.clone()  # the graphs read the old buffer
    torch.testing.assert_close(runner.run([Span([7], 0, [0])]), eager[6])
    assert not torch.allclose(eager[7], eager[6])


def test_kvrelay_check_fails_graphs_that_are_not_replayed(llama, tmp_path, monkeypatch):
    job = Job(str(tmp_path), EngineOptions())
    spec = make_spec(llama.folder, device="cuda", kernels="triton", max_step_tokens=64)
    job.spec_file.write_bytes(msgspec.json.encode(spec))
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
    assert [finding.passed for finding in compare_with_eager(job)] == [False] * 5


def test_no_fence_before_the_host_reads_a_download(monkeypatch):
    assert device.AsyncHostCopy(torch.ones(2, device="cuda")).wait() == [[1, 1]]
    monkeypatch.setattr(device.Event, "wait", lambda _: None)
    with pytest.raises(RaceError, match="tolist"):
        device.AsyncHostCopy(torch.ones(2, device="cuda")).wait()


def test_no_fence_before_a_side_stream_reads_a_frame(monkeypatch, caplog):
    monkeypatch.setattr(device.Event, "wait", lambda _: None)
    copier, frames, done = Copier(CUDA), [], threading.Event()
    copier.to_frame(torch.ones(8, device="cuda"), frames.append)
    copier.when_written(done.set)
    assert done.wait(30)
    copier.close()
    assert not frames
    assert "RaceError: a copy races" in caplog.text

import pytest
import torch

from kvrelay.engine.runner import ModelRunner
from kvrelay.protocol.messages import Capacity
from kvrelay_kernels.batch import Span
from tests.support.engines import make_runner


@pytest.fixture
def runner(llama):
    made = make_runner(llama.folder)
    return ModelRunner(made.model, made.fingerprint, Capacity(256, 200, 512, 0), kv_only=False)


def test_a_full_batch_of_decodes_replays_a_graph_without_long_tiles(runner, monkeypatch):
    batches = []
    monkeypatch.setattr(runner, "_forward", lambda batch: batches.append(batch) or batch.tokens)
    runner.capture_graphs(lambda forward: forward)
    runner.run([Span([0], 0, [page]) for page in range(200)])
    (batch,) = batches
    assert (len(batch.tokens), len(batch.long_tiles), batch.max_partials) == (224, 0, 0)


def test_steps_run_eagerly_after_a_capture_fails(runner):
    step = [Span([1, 2, 3], 0, [0])]
    expected = runner.run(step).clone()
    runner.capture_graphs(lambda forward: lambda: pytest.fail("an old graph was replayed"))

    def capture(forward):
        raise RuntimeError("operation not permitted when stream is capturing")

    with pytest.raises(RuntimeError, match="capturing"):
        runner.capture_graphs(capture)
    assert torch.equal(runner.run(step), expected)

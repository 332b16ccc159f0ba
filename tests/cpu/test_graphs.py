"""Replaying a recorded forward pass gives the bits that running it does."""

import gc

import pytest
import torch

from kvrelay.engine.graphs import CPU_BUCKETS
from kvrelay_kernels import cpu
from kvrelay_kernels.batch import Span
from tests.support.engines import make_runner
from tests.support.models import VOCAB_SIZE, prompt


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama-biased", {}),
        ("qwen2", {"dtype": "bfloat16"}),
        ("qwen3", {"quantization": "int4", "kv_cache_dtype": "fp8"}),
        ("mixtral", {}),
    ],
    ids=str,
)
def test_every_size_of_graph_equals_an_eager_step(tiny, family, options):
    replayed, eager = (make_runner(tiny(family).folder, **options) for _ in range(2))
    eager._graphs = None
    for runner in (replayed, eager):
        runner.run([Span(prompt(40), 0, [0, 1, 2])])
    gc.collect()
    layers_run = replayed.model.layers_run
    for size in CPU_BUCKETS:
        fresh = [Span([token], 0, [10 + row]) for row, token in enumerate(prompt(size // 2))]
        step = [Span(prompt(size - len(fresh), seed=1), 40, [0, 1, 2, 3]), *fresh]
        assert torch.equal(replayed.run(step), eager.run(step))
    assert replayed.model.layers_run == layers_run, "a step ran in Python"


def test_a_replay_refuses_a_token_outside_the_vocabulary(llama):
    with pytest.raises(IndexError, match="outside the vocabulary"):
        make_runner(llama.folder).run([Span([VOCAB_SIZE], 0, [0])])


@pytest.mark.parametrize(
    ("between", "cause"),
    [
        (lambda x: x.mul_(2), "calls torch's mul_"),
        (lambda x: x + 1, "calls torch's add"),
        (lambda x: x.float(), "float makes a copy"),
        (lambda x: x[[1, 0]], "__getitem__ makes a copy"),
    ],
)
def test_a_pass_that_computes_in_torch_is_not_recorded(between, cause):
    x = torch.ones(2, 64, dtype=torch.bfloat16)
    with pytest.raises(cpu.NotRecordableError, match=cause):
        cpu.capture(lambda: cpu.silu_and_multiply(between(cpu.silu_and_multiply(x))))
    assert cpu.silu_and_multiply(x).float().mean() == pytest.approx(0.73, abs=0.01)


def test_a_recording_reuses_only_the_buffers_that_are_free():
    x, weight = torch.randn(3, 32), torch.randn(32)

    def forward():
        first, _ = hidden, total = cpu.add_rms_norm(x, None, weight, 1e-5)
        for _ in range(20):
            hidden, total = cpu.add_rms_norm(hidden, total, weight, 1e-5)
            addresses.add(hidden.data_ptr())
        return cpu.add_rms_norm(hidden, first.view(3, 32), weight, 1e-5)[0]

    addresses = set()
    replay = cpu.capture(forward)
    assert len(addresses) <= 4
    x.normal_()
    assert torch.equal(replay(), forward())

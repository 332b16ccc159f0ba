import pytest
import torch

from kvrelay.config.model import Rope
from kvrelay.layers.rotary import cos_sin_table
from kvrelay_kernels import reference, triton_ops
from kvrelay_kernels.batch import BatchLayout
from tests.support.kernels import random_step


@pytest.mark.parametrize("width", [576, 4096])
@pytest.mark.parametrize("with_residual", [False, True])
def test_add_rms_norm(target, width, with_residual):
    x, weight = target.randn(5, width), target.randn(width)
    residual = target.randn(5, width) if with_residual else None
    target.assert_close(
        triton_ops.add_rms_norm(x, residual, weight, 1e-5),
        reference.add_rms_norm(x, residual, weight, 1e-5),
    )


@pytest.mark.parametrize("width", [160, 1536])
def test_silu_and_multiply(target, width):
    gate_up = 4 * target.randn(3, 2 * width)
    target.assert_close(triton_ops.silu_and_multiply(gate_up), reference.silu_and_multiply(gate_up))


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 64), (8, 2, 128), (2, 1, 24)])
@pytest.mark.parametrize("with_norm", [False, True])
def test_rope_and_store_and_padding_writes_nothing(target, heads, kv_heads, head_dim, with_norm):
    group = heads // kv_heads
    layout = BatchLayout.for_any_step(16, 4, group)
    batch, _, pages = random_step([(0, 3), (14, 5), (40, 1)], 16, group, target.device, layout)
    qkv = target.randn(16, heads + 2 * kv_heads, head_dim)
    qk_norm = target.randn(2, head_dim) if with_norm else None
    cos_sin = cos_sin_table(Rope(10000.0), head_dim, 64).to(target.device)
    before = target.randn(2, 2, pages, 16, kv_heads, head_dim)

    results = []
    for ops in (triton_ops, reference):
        pool = before.clone()
        results.append((ops.rope_and_store(qkv, pool[1], batch, cos_sin, qk_norm, 1e-6), pool))
        assert torch.equal(pool[0], before[0])
        changed = (pool[1] != before[1]).flatten(1, 2).any(dim=(0, 2, 3))
        assert changed.nonzero().flatten().tolist() == sorted(batch.slots[:9].tolist())
    target.assert_close(*results)


def test_gather_and_scatter_pages(target):
    pool = target.randn(3, 2, 9, 16, 5, 64)
    pages = torch.tensor([7, 0, 4], dtype=torch.int32, device=target.device)
    data = triton_ops.gather_pages(pool, pages)
    assert torch.equal(data, reference.gather_pages(pool, pages))
    assert torch.equal(data[0], pool[:, :, 7])

    expected = pool.clone()
    triton_ops.scatter_pages(pool, pages + 1, data)
    reference.scatter_pages(expected, pages + 1, data)
    assert torch.equal(pool, expected)
    assert torch.equal(pool[:, :, 8], data[0])

"""CUDA allows only 65,535 programs along a grid's second and third axes."""

import pytest
import torch
from triton.runtime.jit import KernelInterface

from kvrelay_kernels import triton_ops
from kvrelay_kernels.batch import BatchLayout, SamplingBatch
from kvrelay_kernels.triton_ops import expand_kv
from tests.kernels.conftest import Target
from tests.kernels.test_gemm import random_experts, random_matrix


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_every_op(size):
    """The step has `size` tokens, tiles of each kind, pages and sampled rows."""
    layout = BatchLayout(size, size, size, size, size)
    batch = layout.view(empty(layout.header_size + size, dtype=torch.int32))
    pool, x = empty(2, 2, size, 16, 2, 16, dtype=torch.float8_e4m3fn), empty(size, 64)
    target = Target("cpu", torch.bfloat16)
    experts, _ = random_experts("int4", target, 4)
    dense, _ = random_matrix("int4", (1, 64, 64), target)
    dense, *experts = (each.map(lambda tensor: tensor.to("meta")) for each in (dense, *experts))

    triton_ops.add_rms_norm(x, x, empty(64), 1e-5)
    queries = triton_ops.rope_and_store(empty(size, 8, 16), pool[0], batch, empty(9, 2, 8), None, 0)
    triton_ops.paged_attention(queries, pool[0], batch, None)
    triton_ops.linear(x, dense)
    triton_ops.mix_experts(x, empty(size, 4), *experts, 2, True, batch.slots)
    triton_ops.scatter_pages(pool, batch.pages, triton_ops.gather_pages(pool, batch.pages))
    triton_ops.apply_masks(x, batch.tokens, empty(size, 2))
    triton_ops.sample(x, SamplingBatch(empty(size), empty(size), empty(size, 3)))


@pytest.mark.interpreter
def test_only_the_first_axis_of_a_grid_grows_with_the_step(monkeypatch):
    grids = []
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda _, grid: lambda *a, **k: grids.append(grid)
    )
    monkeypatch.setattr(expand_kv, "MAX_SCRATCH_BYTES", 2**40)
    launch_every_op(2**16)
    launches = len(grids)
    launch_every_op(2**20)
    assert launches == 18
    assert [grid[1:] for grid in grids[:launches]] == [grid[1:] for grid in grids[launches:]]
    assert max(size for grid in grids for size in grid[1:]) < 2**16

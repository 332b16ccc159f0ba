import json
import os
import subprocess
import sys

import pytest
import torch
from triton.runtime.jit import KernelInterface

from kvrelay_kernels import triton_ops
from tests.kernels.conftest import Target
from tests.kernels.test_compile import SHARED_MEMORY_KIB
from tests.kernels.test_gemm import random_experts

EVERY_TILE = [1, 48, 200, 512]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "rows"),
    [
        (90, "bfloat16", [1]),
        (90, "bfloat16", EVERY_TILE),
        (90, "float32", [1]),
        (80, "float16", EVERY_TILE),
    ],
)
def test_the_gemm_compiles_fits_and_is_warmed_up(tiny, capability, dtype, rows, pytestconfig):
    arguments = map(str, (tiny("qwen3-moe").folder, capability, dtype, *rows))
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compile_gemm_for_gpu", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
    )
    result = json.loads(output)
    names, shared, spills = zip(*result["variants"], strict=True)
    assert {"_gemm", "_sum_parts", "_choose_experts", "_list_pairs"} <= set(names)
    assert ("_expand_weights" in names) == (max(rows) >= 512)
    assert max(shared) <= SHARED_MEMORY_KIB[capability] * 1024
    assert not any(spills)
    assert result["warm"] > 0
    assert result["late"] == []


@pytest.mark.parametrize("format", ["plain", "int4"])
def test_experts_read_nothing_back(format, monkeypatch):
    """Tensors on the meta device have no data, so a read would raise."""
    launches = []
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda _, grid: lambda *a, **k: launches.append(grid)
    )
    matrices, _ = random_experts(format, Target("cpu", torch.bfloat16), 8)
    matrices = [each.map(lambda tensor: tensor.to("meta")) for each in matrices]
    x, logits = (torch.empty(48, n, device="meta", dtype=torch.bfloat16) for n in (64, 8))
    assert triton_ops.mix_experts(x, logits, *matrices, 6, True).shape == x.shape
    assert len(launches) == 6

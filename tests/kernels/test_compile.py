import json
import os
import subprocess
import sys

import pytest

SHARED_MEMORY_KIB = {80: 163, 90: 227}
KERNELS = {
    "_apply_masks",
    "_add_rms_norm",
    "_attend",
    "_best_of_each_block",
    "_copy_pages",
    "_find_cutoffs",
    "_merge_splits",
    "_rope_and_store",
    "_silu_and_multiply",
}


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim"),
    [(90, "bfloat16", 128), (90, "float32", 64), (80, "bfloat16", 128), (80, "float16", 64)],
)
def test_every_kernel_compiles_fits_and_is_warmed_up(capability, dtype, head_dim, pytestconfig):
    output = subprocess.check_output(
        [
            sys.executable,
            "-m",
            "tests.kernels.compile_for_gpu",
            f"{capability}",
            dtype,
            f"{head_dim}",
        ],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
    )
    result = json.loads(output)
    assert {name for name, _ in result["variants"]} == KERNELS
    assert max(shared for _, shared in result["variants"]) <= SHARED_MEMORY_KIB[capability] * 1024
    assert result["late"] == []

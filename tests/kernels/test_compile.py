import json
import os
import subprocess
import sys

import pytest

SHARED_MEMORY_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
KERNELS = {
    "_activate",
    "_apply_masks",
    "_add_rms_norm",
    "_attend",
    "_best_of_each_block",
    "_copy_pages",
    "_find_cutoffs",
    "_merge_splits",
    "_rope_and_store",
}


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim", "page_size", "kv_dtype"),
    [
        (90, "bfloat16", 128, 64, "bfloat16"),
        pytest.param(90, "float32", 64, 16, "float32", marks=pytest.mark.slow),
        pytest.param(80, "bfloat16", 128, 16, "bfloat16", marks=pytest.mark.slow),
        pytest.param(80, "float16", 64, 64, "float8_e4m3fn", marks=pytest.mark.slow),
        pytest.param(90, "bfloat16", 128, 16, "float8_e4m3fn", marks=pytest.mark.slow),
        pytest.param(90, "float16", 64, 16, "float16", marks=pytest.mark.slow),
        pytest.param(89, "bfloat16", 128, 64, "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_compiles_fits_and_is_warmed_up(
    capability, dtype, head_dim, page_size, kv_dtype, pytestconfig
):
    arguments = map(str, (capability, dtype, head_dim, page_size, kv_dtype))
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compile_for_gpu", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
    )
    result = json.loads(output)
    expands_kv = kv_dtype == "float8_e4m3fn" and capability < 90
    assert {name for name, _ in result["variants"]} == KERNELS | (
        {"_expand_pages"} if expands_kv else set()
    )
    assert max(shared for _, shared in result["variants"]) <= SHARED_MEMORY_KIB[capability] * 1024
    assert result["late"] == []
    if capability == 90 and dtype != "float32":
        short, long = result["attention"]
        assert long["has_wgmma"]
        assert short["spilled_bytes"] == long["spilled_bytes"] == 0
        assert short["slow_conversions"] == long["slow_conversions"] == 0
        # The next keys and the next values are on their way while these are multiplied.
        assert min(short["copies_in_flight"], long["copies_in_flight"]) >= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype"), [(90, "bfloat16"), (89, "bfloat16"), (80, "float32")]
)
def test_a_hybrid_models_kernels_compile_fit_and_are_warmed_up(capability, dtype, pytestconfig):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compile_hybrid_for_gpu", str(capability), dtype],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
    )
    result = json.loads(output)
    own = {"_convolve", "_store_inputs", "_recur", "_norm_and_gate", "_shrink", "_expand"}
    names, shared, _ = zip(*result["variants"], strict=True)
    assert own <= set(names)
    assert max(shared) <= SHARED_MEMORY_KIB[capability] * 1024
    if dtype != "float32":
        spilled = max(each for name, _, each in result["variants"] if name in own)
        assert spilled <= (0 if capability == 90 else 64)
    assert result["late"] == []

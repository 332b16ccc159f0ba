import json
import os
import subprocess
import sys

import pytest

from tests.kernels.test_compile import SHARED_MEMORY_KIB

TENSOR_MEMORY_COLUMNS = 512


@pytest.mark.parametrize(
    ("capability", "words"),
    [
        (89, "float32, 2 of plain"),
        (100, "bfloat16, 2 of int4"),
        *(pytest.param(each, "", marks=pytest.mark.slow) for each in SHARED_MEMORY_KIB),
    ],
)
def test_every_row_of_the_tile_tables_fits_the_card(capability, words, pytestconfig):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compile_tables_for_gpu", str(capability), words],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
    )
    needs = json.loads(output)
    assert needs
    too_large = {
        variant: (shared, tmem_size)
        for variant, (shared, tmem_size) in needs.items()
        if shared > SHARED_MEMORY_KIB[capability] * 1024 or tmem_size > TENSOR_MEMORY_COLUMNS
    }
    assert too_large == {}
    # Only the tensor cores use tensor memory, and they would round float32 to TF32.
    assert [name for name, (_, tmem_size) in needs.items() if "float32" in name and tmem_size] == []

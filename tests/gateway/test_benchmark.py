import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_gateway_benchmark_runs_and_every_token_has_its_own_chunk(llama, pytestconfig):
    sizes = ["--streams", "32", "--tokens", "16000", "--requests", "100", "--prompt-tokens", "512"]
    command = [sys.executable, "-m", "benchmarks.gateway", llama.folder, *sizes]
    table = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath)
    assert table.count("1.00 tokens a chunk") == 3
    assert table.count("512-token prompts") == 2

"""The `gpu` tests must run on a host that lacks the clients, and survive each other's crashes."""

import os
import subprocess
import sys

import pytest

from tests.gpu.run import run

WITHOUT_CLIENTS = """
import sys, pytest
sys.modules["openai"] = None
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("marks", "status"), [("gpu", 0), ("not slow", 2)])
def test_a_missing_client_is_an_error_unless_only_gpu_tests_run(marks, status, pytestconfig):
    files = "tests/e2e/test_bad_input.py", "tests/shared/test_sharing.py"
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_CLIENTS, "--collect-only", "-q", "-m", marks, *files],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stdout
    assert "[cuda]" in result.stdout


def test_a_crash_in_one_file_fails_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, body in {"a": "os._exit(9)", "b": "os.mkdir('b_ran')"}.items():
        source = f"import os\nfrom pytest import mark\n@mark.gpu\ndef test(): {body}\n"
        (tmp_path / f"test_{name}.py").write_text(source)
    assert run(["-q"], os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}) == ["test_a.py"]
    assert (tmp_path / "b_ran").exists()

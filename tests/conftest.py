import atexit
import gc
import os
import re
from dataclasses import replace

# Models are tiny and tests run side by side, so more threads would only spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import HealthCheck, settings

from kvrelay.heap import begin_loading, end_loading
from kvrelay_cli.commands.check.hand_off import FALLBACK
from tests.support import fake_cuda

OPTIONAL = {
    "anthropic",
    "grpc",
    "compressed_tensors",
    "jsonschema",
    "matplotlib",
    "openai",
    "peft",
    "playwright",
    "sentence_transformers",
}
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


class ModuleForGpuHosts(pytest.Module):
    """A GPU host may lack the clients that other tests import, which must not stop collection."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if not isinstance(cause := error.__cause__, ModuleNotFoundError):
                raise
            missing = cause.name.partition(".")[0]
            if missing not in OPTIONAL or "mark.gpu" in self.path.read_text():
                raise  # a file with `gpu` tests must import its clients lazily
            pytest.skip(f"{self.nodeid} needs {missing}", allow_module_level=True)


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu: a `gpu` test that the fake device cannot run")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The garbage collector would take a third of the time of importing the tests."""
    begin_loading()
    try:
        return (yield)
    finally:
        end_loading()
        atexit.register(gc.unfreeze)  # or Triton's bindings would report frozen objects as leaks


def pytest_pycollect_makemodule(module_path, parent):
    if re.match(r"gpu\b(?!.*\bor\b)", parent.config.option.markexpr):  # only `gpu` tests will run
        return ModuleForGpuHosts.from_parent(parent, path=module_path)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and fake_cuda.IS_ACTIVE:
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter"):
        if HAS_GPU:
            pytest.skip("Triton compiles here; hide the GPU to run its interpreter")
        from triton.runtime.interpreter import interpreter_builder as builder

        # These checks take a quarter of its time, and it drops their results unless it debugs.
        builder.options = replace(builder.options, sanitize_overflow=False)


@pytest.fixture(autouse=True)
def _no_fallback_in_gpu_tests(request):
    """Start-up only warns when graphs or sharing fail, and the test would pass without them."""
    is_checked = request.node.get_closest_marker("gpu")
    caplog = request.getfixturevalue("caplog") if is_checked else None
    yield
    if caplog:
        assert not [each for each in caplog.get_records("call") if FALLBACK in each.getMessage()]


@pytest.fixture(scope="session")
def fake_gpu(tmp_path_factory):
    """The environment for a process that has the fake CUDA device."""
    return os.environ | fake_cuda.environment(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family) is a small random model on disk, with transformers' copy as its oracle."""
    from functools import cache

    from tests.support.models import TinyModel

    return cache(lambda family="llama": TinyModel(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def llama(tiny):
    return tiny("llama")

import os

# Models are tiny and tests run side by side, so more threads would only spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import HealthCheck, settings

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and HAS_GPU:
        pytest.skip("Triton compiles here; hide the GPU to run its interpreter")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family) is a small random model on disk, with transformers' copy as its oracle."""
    from functools import cache

    from tests.support.models import TinyModel

    return cache(lambda family="llama": TinyModel(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def llama(tiny):
    return tiny("llama")

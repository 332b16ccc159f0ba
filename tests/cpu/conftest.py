import os
import shlex

import pytest
import torch

from kvrelay_kernels.cpu import library


@pytest.fixture(autouse=True)
def _seed_and_threads():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def chosen_build():
    """test_builds.py runs the ops' tests again, with the compiler's flags in TEST_CFLAGS."""
    with pytest.MonkeyPatch.context() as patch:
        if flags := shlex.split(os.environ.get("TEST_CFLAGS", "")):
            built = library.load(flags)
            patch.setattr("kvrelay_kernels.cpu.library._built", lambda: built)
        yield

"""Python imports this at start-up if its folder is on PYTHONPATH."""

from tests.support.fake_cuda.runtime import install

install()

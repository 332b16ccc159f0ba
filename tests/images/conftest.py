import pytest

from tests.support.images import tiny_idefics


@pytest.fixture(scope="session")
def idefics(tmp_path_factory):
    return tiny_idefics(tmp_path_factory.mktemp("idefics"))

from typing import NamedTuple

import pytest
import torch

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Target(NamedTuple):
    device: str
    dtype: torch.dtype

    def randn(self, *shape):
        return torch.randn(shape, device=self.device).to(self.dtype)

    def assert_close(self, actual, expected):
        tolerance = TOLERANCE[self.dtype]
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


# The interpreter cannot multiply bfloat16, so only a GPU checks it.
@pytest.fixture(
    params=[
        pytest.param(Target("cpu", torch.float32), marks=pytest.mark.interpreter, id="float32"),
        pytest.param(Target("cpu", torch.float16), marks=pytest.mark.interpreter, id="float16"),
        pytest.param(Target("cuda", torch.float32), marks=pytest.mark.gpu, id="gpu-float32"),
        pytest.param(Target("cuda", torch.bfloat16), marks=pytest.mark.gpu, id="gpu-bfloat16"),
    ]
)
def target(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.interpreter),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    return request.param

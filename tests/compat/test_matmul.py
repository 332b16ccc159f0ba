import pytest
import torch
from kvrelay.models.matmul import HalfMatrix, fits_float16, multiply, pack


def weight(dtype, scale=0.05):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(200, 136, generator=generator) * scale).to(dtype).float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [0, 1, 7, 300])
def test_a_packed_matrix_multiplies_in_float32(dtype, rows):
    matrix, x, bias = weight(dtype), torch.randn(rows, 136), torch.randn(200)
    packed = pack(matrix)
    expected = (x.double() @ matrix.double().T + bias).float()
    torch.testing.assert_close(multiply(x, packed, bias), expected, atol=3e-6, rtol=1e-6)
    torch.testing.assert_close(packed.to_dense(), matrix, atol=2**-25, rtol=0)


def test_weights_are_halved_only_if_that_loses_nothing():
    assert fits_float16(weight(torch.bfloat16))
    assert not fits_float16(weight(torch.float32))
    assert not fits_float16(weight(torch.bfloat16, scale=1e-6))  # under float16's range
    assert not fits_float16(weight(torch.bfloat16, scale=1e5))  # over it
    assert not isinstance(pack(weight(torch.float32)), HalfMatrix)

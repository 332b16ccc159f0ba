"""How far a result may be from its reference."""

import torch
from torch import Tensor

from kvrelay_cli.commands.bench import kernels_report
from kvrelay_cli.commands.check.results import Finding

# `bench kernels` judges a whole result, and the worst of its rows is further off than that.
TOLERANCES = {dtype: 2 * tolerance for dtype, tolerance in kernels_report.TOLERANCES.items()}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the worst row's error, over that row's norm or a typical row's if that is larger.

    Both are `[..., width]`. Integers must be equal, and a NaN gives a result that is NaN.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return float("inf")
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else float("inf")
    actual, expected = actual.float(), expected.float()
    if torch.equal(actual, expected):  # masked logits are infinite, and cannot be subtracted
        return 0.0
    norms = expected.norm(dim=-1)
    return float(((actual - expected).norm(dim=-1) / norms.clamp(min=norms.mean())).max())


def judge(name: str, errors: list[float], tolerance: float) -> Finding:
    worst = float(torch.tensor(errors).max())  # unlike Python's max, it never drops a NaN
    detail = f"relative error {worst:.1e}, of at most {tolerance:.0e}"
    return Finding(name, detail, passed=worst <= tolerance)

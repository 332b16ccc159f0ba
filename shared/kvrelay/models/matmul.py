"""A weight matrix, laid out for the device that multiplies by it."""

import platform

import torch
import torch.nn.functional as F
from torch import Tensor

TYPICAL_ROWS = 8  # a hint for the layout; any number of rows works


def pack(weight: Tensor) -> Tensor:
    """On CPU, torch's plain product takes two or three times as long for a few rows as for one.

    oneDNN's, on a weight that is reordered once, takes about the same for both. Forced runs, drafts
    and small batches are only cheap with it. These are the ops that torch's own compiler emits.
    """
    is_onednn = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
    if is_onednn and weight.is_cpu and weight.dtype == torch.float32:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
    return weight


def multiply(x: Tensor, packed: Tensor, bias: Tensor | None = None) -> Tensor:
    if not packed.is_mkldnn:
        return F.linear(x, packed, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    return product

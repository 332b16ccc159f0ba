"""A grammar's bit masks, applied to logits."""

import math

import torch
from torch import Tensor


def apply_masks(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    shifts = torch.arange(32, dtype=torch.int32, device=masks.device)
    is_banned = ((masks[:, :, None] >> shifts) & 1 == 0).flatten(1)[:, : logits.shape[1]]
    logits[rows] = logits[rows].masked_fill_(is_banned, -math.inf)

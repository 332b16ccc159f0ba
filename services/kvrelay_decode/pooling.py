"""Turns a prompt's hidden states into its embedding, a chunk at a time."""

import torch
from torch import Tensor

from kvrelay_decode.generation import Generation


def pool(generation: Generation, hidden: Tensor, start: int) -> Tensor:
    """Takes `[tokens, hidden]` from position `start` on. Returns the float32 result so far."""
    if generation.pooling == "lasttoken":
        return hidden[-1].to(torch.float32, copy=True)
    length, rows = generation.prompt_len, hidden.float()
    if generation.pooling == "weightedmean":
        weights = torch.arange(start + 1, start + len(rows) + 1, device=rows.device)
        rows = rows * (weights[:, None] * 2 / (length + 1))
    # A preempted prompt begins again from its first token.
    before = generation.pooled if start and generation.pooled is not None else 0
    return rows.sum(0) / length + before

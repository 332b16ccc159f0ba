"""Edits to the logits before sampling.

They are rebuilt each step from a sequence's tokens, so there is no state to lose when it is
preempted or resumed elsewhere. Rows that ask for none cost nothing.
"""

import math

import numpy as np
import torch
from torch import Tensor

from kvrelay.device import upload
from kvrelay.engine.runner import resolve_placeholders
from kvrelay_decode.generation import Generation
from kvrelay_decode.sampling.rows import Row


def edit_logits(
    logits: Tensor, rows: list[Generation], sampled: Tensor | None, lengths: list[int] | None = None
) -> Tensor:
    """Returns `logits` itself if no row asks for an edit. `sampled` is the previous step's.

    A row sees only the first of its generation's tokens that `lengths` gives.
    """
    views = list(map(Row, rows, lengths or [len(each.tokens) for each in rows]))
    penalized = [row for row, each in enumerate(rows) if _has_penalty(each)]
    biases = [(row, *edit) for row, view in enumerate(views) for edit in _biases(*view).items()]
    if not penalized and not biases:
        return logits
    logits = logits.clone()
    if penalized:
        index = upload(penalized, np.int64, logits.device)
        logits[index] = _penalize(logits[index], [views[row] for row in penalized], sampled)
    if biases:
        cells = [row * logits.shape[1] + token for row, token, _ in biases]
        values = upload([bias for _, _, bias in biases], np.float32, logits.device)
        logits.view(-1).index_add_(0, upload(cells, np.int64, logits.device), values)
    return logits


def _has_penalty(generation: Generation) -> bool:
    sampling = generation.sampling
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


def _biases(generation: Generation, length: int) -> dict[int, float]:
    sampling = generation.sampling
    # A grammar that has nothing but an end left must be let end, so its mask sees to this.
    if length - generation.prompt_len < sampling.min_tokens and not generation.constraint:
        return sampling.logit_bias | dict.fromkeys(sampling.stop_tokens, -math.inf)
    return sampling.logit_bias


def _penalize(logits: Tensor, rows: list[Row], sampled: Tensor | None) -> Tensor:
    """Repetition counts the prompt, as in transformers; the other two do not, as at OpenAI."""
    settings = [
        (each.repetition_penalty, each.presence_penalty, each.frequency_penalty)
        for each in (row.generation.sampling for row in rows)
    ]
    repetition, presence, frequency = upload(settings, np.float32, logits.device).split(1, dim=1)
    if any(row.generation.sampling.repetition_penalty != 1 for row in rows):
        is_seen = _count_tokens(logits, rows, sampled, with_prompt=True) > 0
        penalized = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(is_seen, penalized, logits)
    counts = _count_tokens(logits, rows, sampled, with_prompt=False)
    return logits.sub(frequency * counts + presence * (counts > 0))


def _count_tokens(
    logits: Tensor, rows: list[Row], sampled: Tensor | None, *, with_prompt: bool
) -> Tensor:
    histories = [each.tokens[0 if with_prompt else each.prompt_len : end] for each, end in rows]
    row_starts = np.repeat(np.arange(len(rows)) * logits.shape[1], list(map(len, histories)))
    tokens = upload(np.concatenate(histories), np.int32, logits.device)
    if sampled is not None:
        tokens = resolve_placeholders(tokens, sampled)
    cells = upload(row_starts, np.int64, logits.device) + tokens
    counts = logits.new_zeros(logits.numel()).index_add_(0, cells, logits.new_ones(len(cells)))
    return counts.view_as(logits)

"""Edits to the logits before sampling. Rows that ask for none cost nothing."""

import math

import numpy as np
import torch
from torch import Tensor

from kvrelay.device import upload
from kvrelay.engine.runner import resolve_placeholders
from kvrelay.kvcache.hashing import Tokens
from kvrelay_decode.generation import Generation
from kvrelay_decode.sampling.rows import Row

# A token of the prompt adds this to its count, once. So a count's whole part is the reply's alone.
IN_PROMPT = 0.5


class TokenCounts:
    """Counts each token of the generations that have penalties, on the device.

    A step uploads only the tokens that are new. Counts can always be made again from a generation's
    tokens, so nothing is lost when it is preempted, or resumed elsewhere.
    """

    def __init__(self, max_generations: int) -> None:
        """No step may sample for more than `max_generations`."""
        self._free = list(range(max_generations))
        self._table: Tensor | None = None  # `[generations, vocabulary]`, once any has a penalty
        self._slots: dict[Generation, int] = {}
        self._counted: dict[Generation, int] = {}  # how many of its tokens are in the table

    def forget(self, generation: Generation) -> None:
        if generation in self._slots:
            self._free.append(self._slots.pop(generation))
            del self._counted[generation]

    def for_rows(self, rows: list[Row], logits: Tensor, sampled: Tensor | None) -> Tensor:
        """Returns `[rows, vocabulary]`. `sampled` is the previous step's `[rows]` of tokens."""
        if self._table is None:
            self._table = logits.new_zeros(len(self._free), logits.shape[1])
        generations = dict.fromkeys(row.generation for row in rows)
        self._assign_slots(self._table, generations)
        committed = []
        for each in generations:
            committed.append(
                (self._slots[each], each.tokens[self._counted[each] : each.num_committed])
            )
            self._counted[each] = each.num_committed
        _add_tokens(self._table, committed, None)

        # Proposals and placeholders may yet change, so they are counted in a copy.
        slots = upload([self._slots[row.generation] for row in rows], np.int64, logits.device)
        counts = self._table[slots]
        pending = [(at, x.tokens[x.num_committed : end]) for at, (x, end) in enumerate(rows)]
        _add_tokens(counts, pending, sampled)
        return counts

    def _assign_slots(self, table: Tensor, generations: dict[Generation, None]) -> None:
        for new in [each for each in generations if each not in self._slots]:
            if not self._free:
                self.forget(next(each for each in self._slots if each not in generations))
            self._slots[new], self._counted[new] = self._free.pop(), new.prompt_len
            prompt = upload(new.tokens[: new.prompt_len], np.int64, table.device)
            table[self._slots[new]].zero_().index_fill_(0, prompt, IN_PROMPT)


def edit_logits(
    logits: Tensor, rows: list[Row], sampled: Tensor | None, counts: TokenCounts
) -> Tensor:
    """Takes `[rows, vocabulary]`, and returns `logits` itself if no row asks for an edit."""
    penalized = [at for at, row in enumerate(rows) if _has_penalty(row.generation)]
    biases = [(at, *edit) for at, row in enumerate(rows) for edit in _biases(*row).items()]
    if not penalized and not biases:
        return logits
    logits = logits.clone()
    if penalized:
        index, chosen = upload(penalized, np.int64, logits.device), [rows[at] for at in penalized]
        logits[index] = _penalize(logits[index], chosen, counts.for_rows(chosen, logits, sampled))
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


def _penalize(logits: Tensor, rows: list[Row], counts: Tensor) -> Tensor:
    """Repetition counts the prompt, as in transformers; the other two do not, as at OpenAI."""
    settings = [
        (each.repetition_penalty, each.presence_penalty, each.frequency_penalty)
        for each in (row.generation.sampling for row in rows)
    ]
    repetition, presence, frequency = upload(settings, np.float32, logits.device).split(1, dim=1)
    if any(row.generation.sampling.repetition_penalty != 1 for row in rows):
        penalized = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(counts > 0, penalized, logits)
    in_reply = counts.floor_()
    return logits.sub(frequency * in_reply + presence * (in_reply > 0))


def _add_tokens(counts: Tensor, runs: list[tuple[int, Tokens]], sampled: Tensor | None) -> None:
    """Adds each run of tokens to its row of `[rows, vocabulary]`."""
    rows, lengths = [row for row, _ in runs], [len(tokens) for _, tokens in runs]
    if not any(lengths):
        return
    tokens = upload(np.concatenate([tokens for _, tokens in runs]), np.int32, counts.device)
    if sampled is not None:
        tokens = resolve_placeholders(tokens, sampled)
    cells = upload(np.repeat(rows, lengths) * counts.shape[1], np.int64, counts.device) + tokens
    counts.view(-1).index_add_(0, cells, counts.new_ones(len(cells)))

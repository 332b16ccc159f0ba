"""A generation's place in its grammar.

A forced run is tokenized once, when it begins, and masks follow it token by token. So the tokens
are the same whether the run is jumped over, stepped through, or replayed after a crash.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache, partial

import numpy as np
from llguidance import LLMatcher
from llguidance.numpy import fill_next_token_bitmask
from numpy.typing import NDArray

from kvrelay.grammar import grammar_tokenizer, new_matcher, raise_if_failed
from kvrelay.tokenizer import TokenizerInfo

CACHED_GRAMMARS = 128

Masks = NDArray[np.int32]  # [rows, words]: bit t of a row is set if token t is allowed


class Constraint:
    """Its methods raise GrammarError."""

    def __init__(self, matcher: LLMatcher, eos_tokens: frozenset[int]) -> None:
        self.eos_tokens = eos_tokens  # which it allows wherever the text may end
        self._matcher = matcher
        self.forced: list[int] = matcher.compute_ff_tokens()  # the tokens that must come next

    @property
    def is_complete(self) -> bool:
        """Says whether nothing more can follow."""
        return self._matcher.is_stopped()

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.forced = self.forced[1:] or self._matcher.compute_ff_tokens()
        raise_if_failed(self._matcher)

    def fill_masks(
        self, masks: Masks, proposals: Sequence[int], avoided: Callable[[int], Collection[int]]
    ) -> None:
        """Row i is for the token after `proposals[:i]`. It avoids `avoided(i)` if it can.

        Rows after a proposal that is not allowed are left as they are, since they are never used.
        """
        state = self
        for row in range(len(masks)):
            state._fill(masks, row, avoided(row))
            if row == len(proposals) or not _allows(masks[row], proposals[row]):
                return
            if state is self:
                state = copy.copy(self)
                state._matcher = self._matcher.deep_copy()
            state.consume(proposals[row])

    def _fill(self, masks: Masks, row: int, avoided: Collection[int]) -> None:
        mask = masks[row].view(np.uint32)
        if self.forced:
            mask[:] = 0
            mask[self.forced[0] // 32] = 1 << self.forced[0] % 32
            return
        fill_next_token_bitmask(self._matcher, masks, row)
        if self._matcher.is_error():
            mask[:] = 0  # which marks the row that failed
            raise_if_failed(self._matcher)
        if avoided:
            narrower = mask.copy()
            for token in avoided:
                narrower[token // 32] &= ~np.uint32(1 << token % 32)
            if narrower.any():
                mask[:] = narrower


def _allows(mask: Masks, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


class Grammars:
    """Compiles grammars, and keeps the recent ones. Safe to call from several threads."""

    def __init__(self, tokenizer: TokenizerInfo) -> None:
        self._eos_tokens = frozenset(tokenizer.eos_tokens)
        self._compile = lru_cache(CACHED_GRAMMARS)(
            partial(new_matcher, grammar_tokenizer(tokenizer))
        )

    def start(self, grammar: str, output: Iterable[int]) -> Constraint:
        """`output` is what an earlier worker has generated already."""
        constraint = Constraint(self._compile(grammar).deep_copy(), self._eos_tokens)
        for token in output:
            constraint.consume(token)
        return constraint

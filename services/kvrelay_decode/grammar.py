"""A generation's place in its grammar.

A forced run is tokenized once, when it begins, and masks follow it token by token. So the tokens
are the same whether the run is jumped over, stepped through, or replayed after a crash.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache, partial

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask
from numpy.typing import NDArray

from kvrelay.grammar import grammar_tokenizer, new_matcher, raise_if_failed
from kvrelay.tokenizer import TokenizerInfo

CACHED_GRAMMARS = 128
LONGEST_TRIGGER = 64  # bytes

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


class Guide:
    """Follows a generation's tokens, and says which constraint holds for the next, if any.

    With a trigger the text is free, and no mask is computed, until the trigger occurs. The grammar
    then holds the text until it is complete, and the text is free again.
    """

    def __init__(
        self,
        start: Callable[[bytes], Constraint | None],
        tokenizer: LLTokenizer,
        trigger: str | None,
    ) -> None:
        """`start` returns the constraint after the given text, unless that breaks the grammar."""
        self._start, self._tokenizer = start, tokenizer
        self._trigger = re.compile(trigger.encode()) if trigger else None
        self._text = bytearray()
        self._searched = 0  # no trigger begins before this
        self.constraint = None if trigger else start(b"")

    @property
    def is_complete(self) -> bool:
        return bool(self.constraint and self.constraint.is_complete)

    def consume(self, token: int) -> None:
        """May raise GrammarError."""
        if self.constraint:
            self.constraint.consume(token)
            if self._trigger and self.constraint.is_complete:
                self.constraint = None
        elif self._trigger:
            start = max(self._searched, len(self._text) - LONGEST_TRIGGER)
            self._text += self._tokenizer.decode_bytes([token])
            if match := self._trigger.search(self._text, start):
                # The token may go on past the trigger. If no call goes on so, it has opened none.
                self._searched = len(self._text)
                self.constraint = self._start(bytes(self._text[match.end() :]))


class Grammars:
    """Compiles grammars, and keeps the recent ones. Safe to call from several threads."""

    def __init__(self, tokenizer: TokenizerInfo) -> None:
        self._eos_tokens = frozenset(tokenizer.eos_tokens)
        self._tokenizer = grammar_tokenizer(tokenizer)
        self._compile = lru_cache(CACHED_GRAMMARS)(partial(new_matcher, self._tokenizer))

    def start(self, grammar: str, output: Iterable[int], trigger: str | None = None) -> Guide:
        """`output` is what an earlier worker has generated already."""
        guide = Guide(partial(self._after, self._compile(grammar)), self._tokenizer, trigger)
        for token in output:
            guide.consume(token)
        return guide

    def _after(self, compiled: LLMatcher, text: bytes) -> Constraint | None:
        matcher, tokens = compiled.deep_copy(), self._tokenizer.tokenize_bytes(text) if text else []
        if tokens and matcher.try_consume_tokens(tokens) < len(tokens):
            return None
        return Constraint(matcher, self._eos_tokens)

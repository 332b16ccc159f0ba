"""Draws text from a grammar at random, with no model."""

import random

import numpy as np
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask

from kvrelay.grammar import grammar_tokenizer, new_matcher, raise_if_failed
from kvrelay.tokenizer import TokenizerInfo
from kvrelay_gateway.input.structured.writer import GrammarWriter
from tests.support.models import END_OF_TURN


class GrammarBench:
    def __init__(self, tokenizer):
        """`tokenizer` is one of the tokenizers library."""
        self.info = TokenizerInfo(tokenizer.to_str(), tokenizer.get_vocab_size(), [END_OF_TURN])
        self.writer, self.tokenizer = GrammarWriter(self.info), tokenizer
        self._for_matchers = grammar_tokenizer(self.info)

    def accepts(self, grammar, text):
        matcher, tokens = new_matcher(self._for_matchers, grammar), self.tokenizer.encode(text).ids
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def draw(self, grammar, seed, endings='"}],', limit=2000):
        """Returns tokens, or None if they do not end. It often tries one of `endings`."""
        matcher, rng, tokens = new_matcher(self._for_matchers, grammar), random.Random(seed), []
        endings = [self.tokenizer.encode(each).ids for each in endings if each]
        mask = allocate_token_bitmask(1, self.info.width)
        while len(tokens) < limit and not matcher.is_stopped():
            run = rng.choice(endings)
            if rng.random() < 0.3 or matcher.validate_tokens(run) < len(run):
                fill_next_token_bitmask(matcher, mask)
                allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0]
                raise_if_failed(matcher)
                run = [int(rng.choice(allowed))]
            matcher.consume_tokens(run)
            raise_if_failed(matcher)
            tokens += run
        return [each for each in tokens if each != END_OF_TURN] if matcher.is_stopped() else None

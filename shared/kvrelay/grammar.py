"""llguidance, set up alike for the gateway, which checks grammars, and for decode workers."""

from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from msgspec import Struct

from kvrelay.markers import MARKERS
from kvrelay.tokenizer import TokenizerInfo


class GrammarError(Exception):
    """A grammar is invalid, or has outgrown llguidance's limits on one step."""


def grammar_tokenizer(lexicon: TokenizerInfo) -> LLTokenizer:
    """Takes about a second for a real vocabulary, and holds the GIL meanwhile."""
    wrapper = TokenizerWrapper(_TextOnlyTokenizer(lexicon))
    return LLTokenizer(wrapper, n_vocab=lexicon.width, eos_token=lexicon.eos_tokens or None)


def control_tokens(lexicon: TokenizerInfo) -> dict[str, int]:
    """Returns the added tokens that no text in a grammar matches, by their spelling."""
    added = _added_tokens(lexicon)
    return {each["content"]: each["id"] for each in added if not _is_text(each)}


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)  # or they would quote the output
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    raise_if_failed(matcher)
    return matcher


def raise_if_failed(matcher: LLMatcher) -> None:
    """A matcher never raises. It only stays in its error state."""
    if matcher.is_error():
        raise GrammarError(matcher.get_error().partition("\n<")[0][:500])


class _TextOnlyTokenizer:
    """Tokenizes forced text into tokens that spell exactly that text.

    Left to itself, llguidance reads "<|im_end|>" in a string constant as the control token and
    then rejects it, fails on text that a normalizer changes, and does not let "</think>" be text.
    """

    bos_token_id = None

    def __init__(self, lexicon: TokenizerInfo) -> None:
        eos = lexicon.eos_tokens or None
        self._base = LLTokenizer(lexicon.tokenizer_json, eos_token=eos, slices=[])
        text = {each["id"] for each in _added_tokens(lexicon) if _is_text(each)}
        known = range(min(self._base.vocab_size, lexicon.width))
        padding = range(len(known), lexicon.width)
        self.eos_token_id = self._base.eos_token
        self.tokens = [self._base.decode_bytes([id]) for id in known]
        self.tokens += [f"<[{id}]>".encode() for id in padding]
        self._control = {id for id in known if self._base.is_special_token(id)} - text
        self.special_token_ids = [*self._control, *padding]

    def __call__(self, data: bytes) -> list[int]:
        tokens = self._base.tokenize_bytes(data)
        is_text = self._control.isdisjoint(tokens) and max(tokens, default=0) < len(self.tokens)
        if is_text and b"".join(self.tokens[id] for id in tokens) == data:
            return tokens
        return self._base.greedy_tokenize(data.decode())


class _Added(Struct):
    added_tokens: list[dict[str, Any]] = []


def _added_tokens(lexicon: TokenizerInfo) -> list[dict[str, Any]]:
    return msgspec.json.decode(lexicon.tokenizer_json, type=_Added).added_tokens


def _is_text(added: dict[str, Any]) -> bool:
    return not added["special"] or added["content"] in MARKERS

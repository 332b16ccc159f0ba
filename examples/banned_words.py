"""A logits processor of one's own. From the repository's root:

    kvrelay serve MODEL --logits-processor banned_words=examples.banned_words:BannedWords

A request then asks for it with

    "logits_processors": [{"name": "banned_words", "args": {"words": ["delve"]}}]
"""

import math
from functools import lru_cache
from typing import Annotated

from msgspec import Meta
from tokenizers import Tokenizer
from torch import Tensor

from kvrelay.processors import Context, LogitsProcessor

Word = Annotated[str, Meta(min_length=1, max_length=64)]


class BannedWords(LogitsProcessor, frozen=True):
    """Bans the token that would complete a word, in its usual tokenization."""

    words: Annotated[tuple[Word, ...], Meta(max_length=100)]

    def apply(self, logits: Tensor, context: Context) -> None:
        for *start, last in _spellings(self.words, context.tokenizer):
            if not start or list(context.output[-len(start) :]) == start:
                logits[last] = -math.inf


@lru_cache
def _spellings(words: tuple[str, ...], tokenizer: Tokenizer) -> list[list[int]]:
    texts = [space + word for word in words for space in ("", " ")]
    return [each.ids for each in tokenizer.encode_batch(texts, add_special_tokens=False)]

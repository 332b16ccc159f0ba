"""Drafts by lookup: what followed the last few tokens when they occurred before."""

from itertools import cycle, islice

from kvrelay.kvcache.hashing import Tokens
from kvrelay_decode.generation import Generation

MATCH_LENGTHS = 8, 4, 3, 2  # a longer match is likelier to go on alike
WINDOW_TOKENS = 2**15  # bounds the search


class NgramDrafter:
    cost = 0.0

    def may_draft(self, generation: Generation) -> bool:
        return bool(look_up(_history(generation), 1))

    def draft(self, wanted: dict[Generation, int]) -> dict[Generation, list[int]]:
        return {each: look_up(_history(each), count) for each, count in wanted.items()}

    def forget(self, generation: Generation) -> None:
        """It keeps nothing."""


def look_up(tokens: Tokens, count: int) -> list[int]:
    """Goes on from the latest earlier match. If that runs into the end, the text has a period."""
    data, width = tokens.tobytes(), tokens.itemsize
    for length in MATCH_LENGTHS:
        ending, limit = data[-length * width :], len(data) - width
        while (at := data.rfind(ending, 0, limit)) >= 0:
            if at % width == 0:
                start = at // width + length
                return list(islice(cycle(tokens[start : start + count]), count))
            limit = at + len(ending) - 1  # the bytes matched across the tokens' edges
    return []


def _history(generation: Generation) -> Tokens:
    end = generation.num_committed
    return generation.tokens[max(0, end - WINDOW_TOKENS) : end]

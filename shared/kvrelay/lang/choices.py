"""Ways for `select` to pick a choice from the logprobs of its tokens."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

Scored = list[list[Any]]  # [logprob, token id, text] of each of a choice's tokens


class ChoiceMethod(NamedTuple):
    """`rank` gives the higher value to the better choice; the first of equals wins."""

    rank: Callable[[list[float], list[float], int], Any]
    needs_unconditional: bool = False

    def decide(
        self, choices: Sequence[str], scored: list[Scored], unconditional: list[Scored] | None
    ) -> tuple[str, dict[str, Any]]:
        """Returns the choice, and its meta info under SGLang's names."""
        values = _agreeing_logprobs(scored)
        priors = list(map(_logprobs, unconditional)) if unconditional else [[]] * len(values)
        longest = max(map(len, values))
        ranks = [self.rank(*each, longest) for each in zip(values, priors, strict=True)]
        meta = {
            "normalized_prompt_logprobs": list(map(fmean, values)),
            "input_token_logprobs": scored,
        }
        if unconditional:
            meta["unconditional_token_logprobs"] = unconditional
            meta["normalized_unconditional_prompt_logprobs"] = ranks
        return choices[ranks.index(max(ranks))], meta


def _logprobs(scored: Scored) -> list[float]:
    """Nothing predicts a text's first token, which counts as certain."""
    return [logprob or 0.0 for logprob, *_ in scored]


def _agreeing_logprobs(scored: list[Scored]) -> list[list[float]]:
    """Choices that start alike must tie, though low bits differ between the rows of a batch."""
    first: dict[tuple[Any, ...], float] = {}
    return [
        [
            first.setdefault(tuple((id, text) for _, id, text in each[:end]), value)
            for end, value in enumerate(_logprobs(each), 1)
        ]
        for each in scored
    ]


def _mean(values: list[float], priors: list[float], longest: int) -> float:
    return fmean(values)


def _token_by_token(values: list[float], priors: list[float], longest: int) -> list[float]:
    """A short choice goes on at its mean."""
    return values + [fmean(values)] * (longest - len(values))


def _mean_gain(values: list[float], priors: list[float], longest: int) -> float:
    return fmean(values) - fmean(priors)


token_length_normalized = ChoiceMethod(_mean)
greedy_token_selection = ChoiceMethod(_token_by_token)
unconditional_likelihood_normalized = ChoiceMethod(_mean_gain, needs_unconditional=True)

"""How one `gen` samples. A run's settings are the defaults of all of its calls."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict


class Settings(TypedDict, total=False):
    min_tokens: int | None
    n: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    stop_regex: str | Sequence[str] | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    ignore_eos: bool | None
    seed: int | None
    regex: str | None
    json_schema: str | Mapping[str, Any] | None
    return_logprob: bool | None
    logprob_start_len: int | None
    top_logprobs_num: int | None
    return_text_in_logprobs: bool | None


Chosen = dict[str, Any]  # the settings that were given, and `max_tokens`

NAMES = frozenset([*Settings.__annotations__, "max_tokens", "max_new_tokens"])
DEFAULT_MAX_TOKENS = 128
DEFAULT_SCHEMA_TOKENS = 1024  # a document that is cut short is of no use


def choose(given: Mapping[str, Any]) -> Chosen:
    """Leaves out what asks for nothing, and makes `stop` a list."""
    if unknown := given.keys() - NAMES:
        raise TypeError(f"unknown setting {min(unknown)!r}")
    chosen = {name: value for name, value in given.items() if value is not None}
    if "max_new_tokens" in chosen:
        chosen["max_tokens"] = chosen.pop("max_new_tokens")
    if "stop" in chosen:
        stop = chosen["stop"]
        chosen["stop"] = [each for each in ([stop] if isinstance(stop, str) else stop) if each]
    return chosen

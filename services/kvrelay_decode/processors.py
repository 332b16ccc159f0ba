"""The logits processors that a worker offers: built in, from entry points, and from flags."""

import math
import sys
from collections.abc import Iterable, Mapping
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta
from torch import Tensor

from kvrelay.device import upload
from kvrelay.errors import StartupError
from kvrelay.markers import THINK_CLOSE, THINK_OPEN
from kvrelay.processors import Context, LogitsProcessor
from kvrelay.protocol.messages import Index, ProcessorCall
from kvrelay_decode.faults import RequestFault

ENTRY_POINT_GROUP = "kvrelay.logits_processors"
MARKER_TOKENS = 16  # a marker, and the white space around it, is within this many tokens
# Beats any real logit, but not a grammar's mask: a half-written character is finished first.
DECISIVE = 1e4

Marker = Annotated[str, Meta(min_length=1, max_length=64)]


class ThinkingBudget(LogitsProcessor, frozen=True):
    """Closes the reasoning once the reply has `budget` tokens."""

    budget: Annotated[int, Meta(ge=0)]
    is_begun: bool = False  # the prompt ends in the middle of a thought
    opener: Marker = THINK_OPEN
    closer: Marker = THINK_CLOSE

    def apply(self, logits: Tensor, context: Context) -> None:
        prompt, output, tokenizer = context
        if not self.budget <= len(output) < self.budget + 4 * MARKER_TOKENS:
            return
        opening, text = (
            tokenizer.decode(list(each), skip_special_tokens=False)
            for each in (prompt[-MARKER_TOKENS:], output)
        )
        is_open = opening.rstrip().endswith(self.opener) or text.lstrip().startswith(self.opener)
        if (is_open or self.is_begun) and self.closer not in text:
            closing = tokenizer.encode(self.closer, add_special_tokens=False).ids
            written = max(
                n for n in range(len(closing)) if list(output[len(output) - n :]) == closing[:n]
            )
            logits[closing[written]] += DECISIVE


class NoRepeatNgram(LogitsProcessor, frozen=True):
    """No run of `size` tokens occurs twice in the prompt and the reply, as in transformers."""

    size: Annotated[int, Meta(ge=1, le=256)]

    def apply(self, logits: Tensor, context: Context) -> None:
        tokens = np.concatenate([context.prompt, context.output]).astype(np.int64, copy=False)
        ends = np.arange(self.size - 1, len(tokens))  # of the earlier runs
        for back in range(1, min(self.size, len(tokens))):
            ends = ends[tokens[ends - back] == tokens[-back]]
        logits.index_fill_(0, upload(tokens[ends], np.int64, logits.device), -math.inf)


class AllowedTokens(LogitsProcessor, frozen=True):
    """No other token is sampled."""

    tokens: Annotated[list[Index], Meta(min_length=1)]

    def apply(self, logits: Tensor, context: Context) -> None:
        index = upload([x for x in self.tokens if x < len(logits)], np.int64, logits.device)
        allowed = logits[index]
        logits.fill_(-math.inf).index_copy_(0, index, allowed)


class BannedRuns(LogitsProcessor, frozen=True):
    """The reply completes none of these runs of tokens."""

    runs: list[Annotated[list[Index], Meta(min_length=1)]]

    def apply(self, logits: Tensor, context: Context) -> None:
        output = context.output
        banned = [
            last
            for *start, last in self.runs
            if last < len(logits) and list(output[max(0, len(output) - len(start)) :]) == start
        ]
        if banned:
            logits.index_fill_(0, upload(banned, np.int64, logits.device), -math.inf)


BUILT_IN: dict[str, type[LogitsProcessor]] = {
    "thinking_budget": ThinkingBudget,
    "no_repeat_ngram": NoRepeatNgram,
    "allowed_tokens": AllowedTokens,
    "banned_runs": BannedRuns,
}


def load_processors(flags: Iterable[str]) -> dict[str, type[LogitsProcessor]]:
    """Each flag is NAME=module:Class, and takes the place of any other of that name."""
    named = [flag.partition("=")[::2] for flag in flags]
    if named:
        sys.path.append(str(Path.cwd()))  # last, so that it shadows no package
    processors = dict(BUILT_IN)
    given = (EntryPoint(name, path, ENTRY_POINT_GROUP) for name, path in named)
    for entry in (*entry_points(group=ENTRY_POINT_GROUP), *given):
        what = f"logits processor {entry.name}={entry.value}"
        try:
            kind = entry.load()
        except Exception as error:
            raise StartupError(f"cannot load {what}: {error!r}") from error
        if not (isinstance(kind, type) and issubclass(kind, LogitsProcessor)):
            raise StartupError(f"{what} is no subclass of kvrelay.processors.LogitsProcessor")
        processors[entry.name] = kind
    return processors


def make_processor(
    offered: Mapping[str, type[LogitsProcessor]], call: ProcessorCall
) -> LogitsProcessor:
    if call.name not in offered:
        raise RequestFault(f"{call.name!r} is not registered on this worker", "logits_processors")
    try:
        return msgspec.json.decode(call.args_json, type=offered[call.name])
    except Exception as error:  # its own `__post_init__` may raise anything
        raise RequestFault(f"args of {call.name}: {error}"[:500], "logits_processors") from error

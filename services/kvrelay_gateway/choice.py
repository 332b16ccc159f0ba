"""One choice's output: from a worker's updates to the text and logprobs that a client sees."""

import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec import Struct

from kvrelay.protocol.messages import FinishReason, Logprob, Origin, PromptReport, Update
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.text.reasoning import ReasoningSplitter, Thinking
from kvrelay_gateway.text.stream import Detokenizer, StopStrings
from kvrelay_gateway.text.tool_calls import CallPiece, CallRules, ToolCallParser
from kvrelay_gateway.text.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class TextRules:
    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special: bool = True
    starts_text: bool = False  # a chat reply does; a completion continues its prompt
    thinking: Thinking | None = None  # None: reasoning is not looked for
    calls: CallRules | None = None


class ScoredToken(NamedTuple):
    token: int
    logprob: Logprob | None  # nothing predicts a prompt's first token
    text_offset: int


class Delta(Struct, gc=False):
    """A stretch of one choice. A whole reply is its deltas joined."""

    index: int
    is_first: bool
    texts: list[str] = []
    tokens: list[int] = []
    scored: list[ScoredToken] = []
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    thoughts: list[str] = []
    calls: list[CallPiece] = []
    # Of each token, with the content that it let out.
    origins: list[tuple[Origin, str]] = []

    def extend(self, later: "Delta") -> None:
        self.texts += later.texts
        self.thoughts += later.thoughts
        self.calls += later.calls
        self.tokens += later.tokens
        self.origins += later.origins
        self.scored += later.scored
        self.finish_reason = later.finish_reason


class Choice:
    def __init__(
        self, index: int, job: Job, vocabulary: Vocabulary, rules: TextRules, echo: str | None
    ) -> None:
        self.index, self.job = index, job
        self.num_tokens = 0
        self.origins = dict.fromkeys(Origin, 0)
        self.num_drafted = 0
        self.is_finished = False
        self.report: PromptReport | None = None
        self.first_output_at = 0.0
        self._latest: list[Update] = []  # from each decode worker that it has run on
        self._vocabulary, self._rules, self._echo = vocabulary, rules, echo
        self._text = Detokenizer(
            vocabulary, starts_text=rules.starts_text, skip_special=rules.skip_special
        )
        self._stops = StopStrings(rules.stop, keep_stop=rules.keep_stop)
        self._reasoning = ReasoningSplitter(rules.thinking) if rules.thinking else None
        self._calls = ToolCallParser(rules.calls) if rules.calls else None
        self._is_parsed = True  # until it is known that nothing looks at the text any more
        self._unspoken = frozenset() if rules.keep_stop else job.sampling.stop_tokens

    @property
    def steps(self) -> int:
        return sum(update.steps for update in self._latest)

    @property
    def preemptions(self) -> int:
        return sum(update.preemptions for update in self._latest)

    def take(self, update: Update) -> Delta:
        """Tokens after the one that completes a stop string are dropped, and not counted."""
        delta = Delta(self.index, self.report is None)
        if update.prompt:
            self._latest.append(update)
            if delta.is_first:
                self.report, self.first_output_at = update.prompt, time.monotonic()
                self._echo_prompt(delta, update.prompt)
        self._latest[-1] = update

        self.num_drafted += update.drafted
        for at, token in enumerate(update.tokens):
            self.num_tokens += 1
            origin = update.origins[at] if update.origins else Origin.SAMPLED
            self.origins[origin] += 1
            delta.tokens.append(token)
            if update.logprobs:
                offset = len(self._echo or "") + self._text.num_chars
                delta.scored.append(ScoredToken(token, update.logprobs[at], offset))
            if token in self._unspoken:
                text = ""
            elif self._is_parsed:
                may_stop = self.num_tokens > self.job.sampling.min_tokens
                text = self._stops.push(self._text.push(token), may_stop=may_stop)
                text = self._sort(delta, text)
            else:
                delta.texts.append(text := self._text.push(token))
            delta.origins.append((origin, text))
            if self._is_parsed and self._is_cut():
                return self._finish(delta, "stop")
        if not update.finish_reason:
            return delta
        self._sort(delta, self._stops.push(self._text.flush()) + self._stops.flush())
        return self._finish(delta, "stop" if self._is_cut() else update.finish_reason)

    def _is_cut(self) -> bool:
        """Whether the text has ended the reply, of which the worker knows nothing."""
        return self._stops.is_stopped or (self._calls is not None and self._calls.is_full)

    def _sort(self, delta: Delta, text: str) -> str:
        """Into reasoning, tool calls and content, which it also returns."""
        if self._reasoning:
            thought, text = self._reasoning.push(text)
            delta.thoughts.append(thought)
            if self._reasoning.is_over:
                self._reasoning = None
        self._is_parsed = bool(self._rules.stop or self._reasoning or self._calls)
        return self._sort_answer(delta, text)

    def _sort_answer(self, delta: Delta, text: str) -> str:
        if self._calls:
            text, pieces = self._calls.push(text)
            delta.calls += pieces
        delta.texts.append(text)
        return text

    def _finish(self, delta: Delta, reason: FinishReason) -> Delta:
        delta.finish_reason, self.is_finished = reason, True
        if self._reasoning:
            thought, text = self._reasoning.flush()
            delta.thoughts.append(thought)
            self._sort_answer(delta, text)
        if calls := self._calls:
            delta.texts.append(calls.flush())
            if delta.finish_reason == "stop" and calls.num_calls and not calls.is_in_arguments:
                delta.finish_reason = "tool_calls"
        return delta

    def _echo_prompt(self, delta: Delta, report: PromptReport) -> None:
        if self._echo is None:
            return
        delta.texts.append(self._echo)
        if report.logprobs is None:
            return
        text = Detokenizer(self._vocabulary, starts_text=True, skip_special=False)
        for token, logprob in zip(self.job.prompt, [None, *report.logprobs], strict=True):
            delta.scored.append(ScoredToken(token, logprob, min(text.num_chars, len(self._echo))))
            is_added_bos = (
                logprob is None
                and token in self._vocabulary.special
                and not self._echo.startswith(self._vocabulary.label(token))
            )
            if not is_added_bos:
                text.push(token)

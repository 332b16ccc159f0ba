"""Turns one job's tokens into events: text, up to any stop string, and thoughts and tool calls."""

from kvrelay.protocol.messages import FinishReason, Origin, PromptReport, Update
from kvrelay_gateway.formats.detokenizer import Detokenizer, StopStrings
from kvrelay_gateway.formats.reasoning import ReasoningSplitter
from kvrelay_gateway.formats.tool_calls import ToolCallParser
from kvrelay_gateway.formats.vocabulary import Vocabulary
from kvrelay_gateway.input.processor import TextRules
from kvrelay_gateway.output.events import (
    CallArguments,
    CallStart,
    Event,
    Finish,
    Reasoning,
    Start,
    Text,
    Token,
    joined,
)
from kvrelay_gateway.scheduling.job import Job


class OutputProcessor:
    def __init__(self, job: Job, vocabulary: Vocabulary, rules: TextRules) -> None:
        self.num_tokens = 0
        self.origins = dict.fromkeys(Origin, 0)
        self.is_finished = False
        self._job, self._vocabulary, self._rules = job, vocabulary, rules
        self._has_started = False
        self._text = Detokenizer(
            vocabulary, starts_text=rules.starts_text, skip_special=rules.skip_special
        )
        self._stops = StopStrings(rules.stop, keep_stop=rules.keep_stop)
        self._reasoning = ReasoningSplitter(rules.thinking) if rules.thinking else None
        self._calls = ToolCallParser(rules.calls) if rules.calls else None
        self._is_parsed = True  # until it is known that nothing looks at the text any more
        self._unspoken = frozenset() if rules.keep_stop else job.sampling.stop_tokens

    def process(self, update: Update) -> list[Event]:
        """Tokens after the one that completes a stop string are dropped, and not counted."""
        events: list[Event] = []
        if update.prompt and not self._has_started:
            self._has_started = True
            events.append(Start(self._scored_prompt(update.prompt)))
            if self._rules.echo:
                events.append(Text(self._rules.echo))

        for at, id in enumerate(update.tokens):
            origin = update.origins[at] if update.origins else Origin.SAMPLED
            self.num_tokens += 1
            self.origins[origin] += 1
            token = Token(id, origin=origin)
            if update.logprobs:
                token.logprob = update.logprobs[at]
                token.text_offset = len(self._rules.echo or "") + self._text.num_chars
            if id not in self._unspoken:
                token.text = self._emit(events, self._text.push(id))
            events.append(token)
            if self._is_parsed and self._is_cut():
                return self._finish(events, "stop")
        if not update.finish_reason:
            return events
        self._parse(events, self._stops.push(self._text.flush()) + self._stops.flush())
        return self._finish(events, "stop" if self._is_cut() else update.finish_reason)

    def _is_cut(self) -> bool:
        """Says whether the text has ended the reply, of which the worker knows nothing."""
        return self._stops.is_stopped or (self._calls is not None and self._calls.is_full)

    def _emit(self, events: list[Event], text: str) -> str:
        """Adds the events for a token's text, and returns the part of it that is content."""
        if self._is_parsed:
            may_stop = self.num_tokens > self._job.sampling.min_tokens
            return self._parse(events, self._stops.push(text, may_stop=may_stop))
        if text:
            events.append(Text(text))
        return text

    def _parse(self, events: list[Event], text: str) -> str:
        if self._reasoning:
            thought, text = self._reasoning.push(text)
            if thought:
                events.append(Reasoning(thought))
            if self._reasoning.is_over:
                self._reasoning = None
        self._is_parsed = bool(self._rules.stop or self._reasoning or self._calls)
        return self._parse_answer(events, text)

    def _parse_answer(self, events: list[Event], text: str) -> str:
        if not self._calls:
            if text:
                events.append(Text(text))
            return text
        start = len(events)
        for char in text:  # one at a time, which keeps text and calls in their order
            content, pieces = self._calls.push(char)
            if content:
                events.append(Text(content))
            for number, name, arguments in pieces:
                if name:
                    events.append(CallStart(number, name))
                events.append(CallArguments(number, arguments))
        return joined(events[start:])

    def _finish(self, events: list[Event], reason: FinishReason) -> list[Event]:
        self.is_finished, finish = True, Finish(reason)
        if self._reasoning:
            thought, text = self._reasoning.flush()
            if thought:
                events.append(Reasoning(thought))
            self._parse_answer(events, text)
        if calls := self._calls:
            if text := calls.flush():
                events.append(Text(text))
            if reason == "stop" and calls.num_calls and not calls.is_in_arguments:
                finish.reason = "tool_calls"
        return [*events, finish]

    def _scored_prompt(self, report: PromptReport) -> list[Token]:
        start, echo = self._rules.score_from, self._rules.echo
        if start is None or report.logprobs is None:
            return []
        logprobs = report.logprobs if start else [None, *report.logprobs]
        tokens = [Token(*each) for each in zip(self._job.prompt[start:], logprobs, strict=True)]
        if echo is None:
            return tokens
        text = Detokenizer(self._vocabulary, starts_text=True, skip_special=False)
        for token in tokens:
            token.text_offset = min(text.num_chars, len(echo))
            is_added_bos = (
                token.logprob is None
                and token.id in self._vocabulary.special
                and not echo.startswith(self._vocabulary.label(token.id))
            )
            if not is_added_bos:
                text.push(token.id)
        return tokens

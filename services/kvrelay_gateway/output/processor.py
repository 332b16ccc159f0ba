"""Turns one job's tokens into events: text, up to any stop string, and thoughts and tool calls."""

from contextlib import suppress

import msgspec

from kvrelay.protocol.messages import FinishReason, Origin, PromptReport, Update
from kvrelay_gateway.formats.calls.parser import CUSTOM_INPUT, CallPiece, ToolCallParser
from kvrelay_gateway.formats.detokenizer import Detokenizer, StopStrings
from kvrelay_gateway.formats.reasoning import FramingFilter, ReasoningSplitter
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
        self.num_tokens = self.num_forced = self.num_accepted = 0
        self.is_finished = False
        self._job, self._vocabulary, self._rules = job, vocabulary, rules
        self._has_started = False
        self._text = Detokenizer(
            vocabulary,
            starts_text=rules.starts_text,
            skip_special=rules.skip_special,
            markers=rules.markers,
        )
        self._stops = StopStrings(rules.stop, keep_stop=rules.keep_stop)
        self._reasoning = None
        if rules.thinking:
            opener = rules.calls.format.opener if rules.calls else ""
            self._reasoning = ReasoningSplitter(rules.thinking, rules.reasoning, opener)
        self._framing = FramingFilter(rules.framing) if rules.framing else None
        self._custom_call: tuple[CallStart, list[str]] | None = None  # with its JSON so far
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
            self.num_tokens += 1
            token = Token(id)
            if update.origins and (origin := update.origins[at]) is not token.origin:
                token.origin = origin
                self.num_forced += origin is Origin.FORCED
                self.num_accepted += origin is Origin.DRAFTED
            if update.logprobs:
                token.logprob = update.logprobs[at]
                token.text_offset = len(self._rules.echo or "") + self._text.num_chars
            if id in self._unspoken:
                pass
            elif self._is_parsed:
                token.text = self._parse(events, self._text.push(id))
            elif text := self._text.push(id):
                token.text = text
                events.append(Text(text))
            events.append(token)
            if self._is_parsed and self._is_cut():
                return self._finish(events, "stop")
        if not update.finish_reason:
            return events
        self._parse(events, self._text.flush())
        if self._reasoning:
            self._parse_split(events, *self._reasoning.flush())
        self._parse_answer(events, self._stops.flush())
        return self._finish(events, "stop" if self._is_cut() else update.finish_reason)

    def _is_cut(self) -> bool:
        """Says whether the text has ended the reply, of which the worker knows nothing."""
        return self._stops.is_stopped or (self._calls is not None and self._calls.is_full)

    def _parse(self, events: list[Event], text: str) -> str:
        """Adds the events for a token's text, and returns the part of it that is content."""
        thought, answer = self._reasoning.push(text) if self._reasoning else ("", text)
        if self._reasoning and self._reasoning.is_over:
            self._reasoning = None
        self._is_parsed = bool(self._rules.stop or self._reasoning or self._calls or self._framing)
        return self._parse_split(events, thought, answer)

    def _parse_split(self, events: list[Event], thought: str, answer: str) -> str:
        """Stop strings end only the answer, since a thought may well spell one."""
        if thought and self._rules.shows_reasoning:
            events.append(Reasoning(thought))
        may_stop = self.num_tokens > self._job.sampling.min_tokens
        return self._parse_answer(events, self._stops.push(answer, may_stop=may_stop))

    def _parse_answer(self, events: list[Event], text: str) -> str:
        if not self._calls:
            return self._add_text(events, text)
        start = len(events)
        for piece in self._calls.push(text):
            if isinstance(piece, str):
                self._end_custom_call(events)
                self._add_text(events, piece)
            else:
                self._add_call_piece(events, piece)
        if not self._calls.is_in_arguments:
            self._end_custom_call(events)
        return joined(events[start:])

    def _add_text(self, events: list[Event], text: str) -> str:
        if text := self._framing.push(text) if self._framing else text:
            events.append(Text(text))
        return text

    def _add_call_piece(self, events: list[Event], piece: CallPiece) -> None:
        number, name, arguments = piece
        if name:
            self._end_custom_call(events)
        if name and self._rules.calls and name in self._rules.calls.custom_names:
            self._custom_call = CallStart(number, name, is_custom=True), []
        elif name:
            events.append(CallStart(number, name))
        if self._custom_call:
            self._custom_call[1].append(arguments)
        else:
            events.append(CallArguments(number, arguments))

    def _end_custom_call(self, events: list[Event]) -> None:
        if self._custom_call:
            (start, pieces), self._custom_call = self._custom_call, None
            text = "".join(pieces)
            with suppress(msgspec.DecodeError, KeyError):  # the client then gets what was written
                text = msgspec.json.decode(text, type=dict[str, str])[CUSTOM_INPUT]
            events += start, CallArguments(start.number, text)

    def _finish(self, events: list[Event], reason: FinishReason) -> list[Event]:
        self.is_finished, finish = True, Finish(reason, self._stops.matched)
        self._end_custom_call(events)
        if calls := self._calls:
            self._add_text(events, calls.flush())
            if reason == "stop" and calls.num_calls and not calls.is_in_arguments:
                finish.reason = "tool_calls"
        if self._framing and (text := self._framing.flush()):
            events.append(Text(text))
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

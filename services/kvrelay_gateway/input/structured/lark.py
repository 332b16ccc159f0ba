"""Grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from kvrelay.markers import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN
from kvrelay_gateway.formats.reasoning import Thinking
from kvrelay_gateway.formats.tool_calls import CallFormat
from kvrelay_gateway.input.structured.formats import narrow_formats

Schema = dict[str, Any]

BODY = "@body"  # the client's own constraint, which is a grammar of its own
_ANY_TEXT = "/(?s:.*)/"
_FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Calls(NamedTuple):
    """The tool calls that a reply may make."""

    format: CallFormat
    parameters: dict[str, Schema]  # by function name
    is_parallel: bool
    is_required: bool


def json_value(schema: Schema, whitespace_pattern: str | None = None) -> str:
    spacing = {"whitespace_pattern": whitespace_pattern} if whitespace_pattern else _FIXED_SPACING
    # This replaces the client's own x-guidance, which could switch refusals off.
    return f"%json {_quote(narrow_formats(schema) | {'x-guidance': spacing})}"


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, use_ascii='d')}/"  # or \d would take any script's digits


def one_of(choices: Sequence[str]) -> str:
    """Returns a whole grammar. One terminal has no limit on its alternatives, as a rule would."""
    return "start: CHOICE\nCHOICE: " + " | ".join(map(_quote, choices))


def reply(thinking: Thinking, calls: Calls | None, *, has_body: bool) -> str:
    """Returns a whole grammar: any reasoning, and then the calls, `BODY` or free text."""
    answers = [BODY] if has_body else []
    rules = []
    if calls:
        rules += _call_rules(calls)
        answers += ["calls"] if has_body or calls.is_required else _text_or_calls(calls, rules)
    opening = {
        Thinking.NO: "",
        Thinking.MAY: f"({_quote(THINK_OPEN)} thought)?",
        Thinking.BEGUN: "thought",
    }[thinking]
    if opening:
        rules += [r"thought: through_close /\n{1,2}/?", _through("through_close", THINK_CLOSE)]
    return "\n".join([f"start: {opening} ({' | '.join(answers)})", *rules])


def _call_rules(calls: Calls) -> list[str]:
    is_hermes = calls.format is CallFormat.HERMES
    key = "arguments" if is_hermes else "parameters"
    functions = " | ".join(
        _quote(f'{{"name": {_quote(name)}, "{key}": ') + f" {json_value(schema)}"
        for name, schema in calls.parameters.items()
    )
    if is_hermes:
        rules = [f"call: {_quote(CALL_OPEN)} call_rest"]
        rules += [rf'call_rest: "\n" ({functions}) "}}\n" {_quote(CALL_CLOSE)}']
    else:
        rules = [f'call: ({functions}) "}}"']
    separator = _quote("\n" if is_hermes else "; ")
    more = f"({separator} call)*" if calls.is_parallel else '""'
    return [*rules, "calls: call more_calls", f"more_calls: {more}"]


def _text_or_calls(calls: Calls, rules: list[str]) -> list[str]:
    """Free text, in which whatever begins a call must be a valid one."""
    if calls.format is CallFormat.LLAMA:
        return ["calls", r"/\s*[^{\s](?s:.*)/"]
    rules += [f"TEXT: {_ANY_TEXT}", _through("through_open", CALL_OPEN)]
    return ["TEXT", "through_open call_rest more_calls"]


def _through(rule: str, marker: str) -> str:
    """Returns any text, as far as the first `marker`."""
    return f"{rule}[lazy]: {_ANY_TEXT} {_quote(marker)}"


def _quote(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

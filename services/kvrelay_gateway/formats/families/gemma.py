"""Gemma 4."""

from kvrelay_gateway.formats.calls.arguments import QuotedArguments
from kvrelay_gateway.formats.calls.format import CallFormat
from kvrelay_gateway.formats.reasoning import ReasoningFormat

CALLS = CallFormat(
    name="gemma4",
    sign=r"<\|tool_call>call:",
    opener="<|tool_call>",
    heads=("call:NAME",),
    arguments=QuotedArguments('<|"|>'),
    tails=("<tool_call|>",),
    separator="<|tool_call>",
)
REASONING = ReasoningFormat(
    name="gemma4", sign="<|channel>thought", opener="<|channel>thought", closer="<channel|>"
)

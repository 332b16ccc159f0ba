"""Granite 3. Granite 4 writes its calls as Hermes does."""

from dataclasses import replace

from kvrelay_gateway.formats.calls.format import CallFormat
from kvrelay_gateway.formats.reasoning import THINK

CALLS = CallFormat(
    name="granite",
    sign=r"<\|tool_call\|>",
    opener="<|tool_call|>",
    intro="[",
    heads=('{"name": "NAME", "arguments": ',),
    tails=("}",),
    separator=", ",
    closer="]",
)
REASONING = replace(
    THINK,
    name="granite",
    sign="<response></response>",
    framing=("<response>", "</response>"),
    is_framed_on_request=True,
)

"""Kimi K2, which writes a call's id where others write the name."""

from kvrelay_gateway.formats.calls.format import CallFormat
from kvrelay_gateway.formats.history import Json, with_call_ids


def _own_id(call: Json, number: int) -> str:
    return f"functions.{call['function']['name']}:{number}"


CALLS = CallFormat(
    name="kimi",
    sign=r"<\|tool_calls_section_begin\|>",
    opener="<|tool_calls_section_begin|>",
    heads=("<|tool_call_begin|>functions.NAME:ID<|tool_call_argument_begin|>",),
    tails=("<|tool_call_end|>",),
    separator="",
    closer="<|tool_calls_section_end|>",
    id_pattern="[0-9]{1,4}",
    adapt=lambda messages: with_call_ids(messages, _own_id),
)

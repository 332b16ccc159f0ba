"""Llama 3, whose calls are the whole reply. Its template takes one call to a message."""

from kvrelay_gateway.formats.calls.format import CallFormat
from kvrelay_gateway.formats.history import one_call_each

CALLS = CallFormat(
    name="llama3",
    sign=r'"name":\s*"\w+",\s*"parameters":\s*\{\s*"sample"',
    opener="",
    trigger=r'\A(<\|python_tag\|>)?\s*(?=\{"name"|\{"type": "function")',
    heads=(
        '{"name": "NAME", "parameters": ',
        '{"type": "function", "name": "NAME", "parameters": ',
    ),
    tails=("}",),
    separator="; ",
    adapt=one_call_each,
)

"""Hermes, Qwen2.5 and Qwen3. A model with no format of its own is told to write this one."""

from kvrelay_gateway.formats.calls.format import CallFormat

CALLS = CallFormat(
    name="hermes",
    sign=r"<tool_call>(\s|\\n)*\{",
    opener="<tool_call>",
    intro="\n",
    heads=('{"name": "NAME", "arguments": ',),
    tails=("}\n</tool_call>",),
    separator="\n<tool_call>\n",
)

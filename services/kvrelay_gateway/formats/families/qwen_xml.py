"""Qwen3-Coder, and Qwen3.5 and later."""

from kvrelay_gateway.formats.calls.arguments import TaggedArguments
from kvrelay_gateway.formats.calls.format import CallFormat

CALLS = CallFormat(
    name="qwen-xml",
    sign=r"<tool_call>\s*<function=",
    opener="<tool_call>",
    intro="\n",
    heads=("<function=NAME>\n",),
    arguments=TaggedArguments(
        key_open="<parameter=", key_close=">", padding="\n", value_close="</parameter>\n"
    ),
    tails=("</function>\n</tool_call>",),
    separator="\n<tool_call>\n",
)

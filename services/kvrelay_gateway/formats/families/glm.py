"""GLM. Up to 4.6 it breaks lines between the tags, and later it does not."""

from dataclasses import replace

from kvrelay_gateway.formats.calls.arguments import TaggedArguments
from kvrelay_gateway.formats.calls.format import CallFormat

CALLS = CallFormat(
    name="glm-5",
    sign=r"<tool_call>\w+<arg_key>",
    opener="<tool_call>",
    heads=("NAME",),
    arguments=TaggedArguments(
        key_open="<arg_key>", key_close="</arg_key><arg_value>", value_close="</arg_value>"
    ),
    tails=("</tool_call>",),
    separator="<tool_call>",
)
CALLS_ON_LINES = replace(
    CALLS,
    name="glm-4",
    sign=r"<tool_call>\w+\n<arg_key>",
    heads=("NAME\n",),
    arguments=TaggedArguments(
        key_open="<arg_key>", key_close="</arg_key>\n<arg_value>", value_close="</arg_value>\n"
    ),
    separator="\n<tool_call>",
)

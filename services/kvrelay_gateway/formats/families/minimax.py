"""MiniMax M2."""

from kvrelay_gateway.formats.calls.arguments import TaggedArguments
from kvrelay_gateway.formats.calls.format import CallFormat

CALLS = CallFormat(
    name="minimax",
    sign="<minimax:tool_call>",
    opener="<minimax:tool_call>",
    intro="\n",
    heads=('<invoke name="NAME">\n',),
    arguments=TaggedArguments(
        key_open='<parameter name="', key_close='">', value_close="</parameter>\n"
    ),
    tails=("</invoke>\n",),
    separator="",
    closer="</minimax:tool_call>",
)

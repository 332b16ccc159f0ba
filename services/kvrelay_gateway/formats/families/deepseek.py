"""DeepSeek. V3 and R1 put the arguments in a fenced block, and V3.1 does not."""

# ruff: noqa: RUF001 (its control tokens are spelled with full-width bars)

from dataclasses import replace

from kvrelay_gateway.formats.calls.format import CallFormat

CALLS = CallFormat(
    name="deepseek-v3.1",
    sign="<｜tool▁sep｜>",
    opener="<｜tool▁calls▁begin｜>",
    heads=("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",),
    tails=("<｜tool▁call▁end｜>",),
    separator="",
    closer="<｜tool▁calls▁end｜>",
)
FENCED_CALLS = replace(
    CALLS,
    name="deepseek-v3",
    sign="(?s)<｜tool▁sep｜>.{0,80}```json",
    heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",),
    tails=("\n```<｜tool▁call▁end｜>",),
    separator="\n",
)

"""Mistral. Nemo writes a JSON list, and later models a control token before each part."""

import re
from dataclasses import replace

from kvrelay_gateway.formats.calls.format import CallFormat
from kvrelay_gateway.formats.history import Json, with_call_ids
from kvrelay_gateway.formats.reasoning import ReasoningFormat

_ID = "[A-Za-z0-9]{9}"  # the templates refuse any other
_SILENCE = " "  # and a turn with no text


def _own_id(call: Json, number: int) -> str:
    return str(call["id"]) if re.fullmatch(_ID, call["id"] or "") else f"{number:09}"


def _adapt(messages: list[Json]) -> list[Json]:
    """The templates want the model to have spoken between a result and the user's next words."""
    adapted: list[Json] = []
    for message in with_call_ids(messages, _own_id):
        if message["role"] == "user" and adapted and adapted[-1]["role"] == "tool":
            adapted.append({"role": "assistant", "content": _SILENCE})
        if message["role"] == "assistant" and not (message["content"] or "tool_calls" in message):
            message = message | {"content": _SILENCE}
        adapted.append(message)
    return adapted


def _with_thinking(message: Json) -> Json:
    if not (thought := message.get("reasoning_content")):
        return message
    parts = {"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}
    return message | {"content": list(parts)}


CALLS = CallFormat(
    name="mistral",
    sign=r"\[ARGS\]",
    opener="[TOOL_CALLS]",
    heads=("NAME[ARGS]",),
    separator="[TOOL_CALLS]",
    id_pattern=_ID,
    adapt=_adapt,
)
CALLS_WITH_IDS = replace(
    CALLS, name="mistral-ids", sign=r"\[CALL_ID\]", heads=("NAME[CALL_ID]ID[ARGS]", *CALLS.heads)
)
JSON_CALLS = replace(
    CALLS,
    name="mistral-json",
    sign=r"\[TOOL_CALLS\] ?\[",
    intro="[",
    heads=('{"name": "NAME", "arguments": ',),
    tails=(', "id": "ID"}', "}"),
    separator=", ",
    closer="]",
)
REASONING = ReasoningFormat(
    name="mistral", sign="[THINK]", opener="[THINK]", closer="[/THINK]", adapt=_with_thinking
)

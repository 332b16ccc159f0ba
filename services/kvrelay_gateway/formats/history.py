"""Rewrites of past turns that several families' templates need."""

from collections.abc import Callable
from itertools import count
from typing import Any

Json = dict[str, Any]


def one_call_each(messages: list[Json]) -> list[Json]:
    """Gives each call a message of its own, which its result follows."""
    split: list[Json] = []
    waiting: list[Json] = []  # the messages of calls whose results have not come yet
    for message in messages:
        if message["role"] != "tool":
            split += waiting
            waiting = []
        elif waiting:
            ids = [each["tool_calls"][0]["id"] for each in waiting]
            id = message.get("tool_call_id")
            split.append(waiting.pop(ids.index(id) if id in ids else 0))
        if calls := message.get("tool_calls"):
            waiting = [{"role": "assistant", "content": "", "tool_calls": [x]} for x in calls]
            waiting[0] = message | {"tool_calls": calls[:1]}
        else:
            split.append(message)
    return split + waiting


def with_call_ids(messages: list[Json], new_id: Callable[[Json, int], str]) -> list[Json]:
    """`new_id` is given each call, and its number in the conversation."""
    numbers, ids, renamed = count(), {}, []
    for message in messages:
        if calls := message.get("tool_calls"):
            new = [call | {"id": new_id(call, next(numbers))} for call in calls]
            ids = {old["id"]: call["id"] for old, call in zip(calls, new, strict=True)}
            message = message | {"tool_calls": new}
        elif message["role"] == "tool" and ids:
            id = ids.get(message.get("tool_call_id")) or next(iter(ids.values()))
            message = message | {"tool_call_id": id}
        renamed.append(message)
    return renamed

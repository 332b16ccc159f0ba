"""Writes the grammar for a request's constraint, with any reasoning and tool calls around it."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvrelay_gateway import limits
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.formats.reasoning import Thinking
from kvrelay_gateway.input.structured import lark

JsonSchema = dict[str, Any] | str | bool
Choices = Annotated[list[str], Meta(min_length=1, max_length=2**16)]


class StructuredOutputs(Struct, kw_only=True):
    """This constraint on a reply has the form of vLLM's field of the same name."""

    json: JsonSchema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    structural_tag: Any = None
    disable_additional_properties: bool | None = None


class GrammarSource(Struct, frozen=True):
    """It is not checked yet. `frame` is our Lark, and `body` is the client's Lark or GBNF."""

    field: str  # to blame
    body: str | None
    frame: str | None = None
    is_json: bool = False


def frame_reply(
    constraint: GrammarSource | None, thinking: Thinking, calls: lark.Calls | None
) -> GrammarSource | None:
    """Puts reasoning before the constraint, and tool calls beside it."""
    if calls and calls.is_required:
        if constraint and not constraint.is_json:
            raise bad_field(constraint.field, "cannot be combined with a required tool call")
        constraint = None  # a JSON format is for an answer, and this reply is none
    if not calls and (not constraint or thinking is Thinking.NO):
        return constraint
    frame = lark.reply(thinking, calls, has_body=constraint is not None)
    if constraint:
        return msgspec.structs.replace(constraint, frame=frame)
    return GrammarSource("tools", None, frame)


def checked_schema(field: str, value: object) -> lark.Schema:
    if isinstance(value, str):
        try:
            value = msgspec.json.decode(value.removeprefix("\ufeff"))
        except (msgspec.DecodeError, RecursionError) as error:
            raise bad_field(field, f"the schema is not JSON: {error}") from error
    if value is True:
        return {}
    if not isinstance(value, dict):
        raise bad_field(field, "the schema must be a JSON object")
    limits.check_depth(field, value, limits.MAX_SCHEMA_DEPTH)
    return value


def grammar_source(field: str, asked: StructuredOutputs) -> GrammarSource:
    for member in ("structural_tag", "disable_additional_properties"):
        if getattr(asked, member):
            raise bad_field(field, f"{member} is not supported", "unsupported_parameter")
    members = asked.json_object or None, asked.json, asked.regex, asked.choice, asked.grammar
    if sum(each is not None for each in members) != 1:
        raise bad_field(field, "give exactly one of json, json_object, regex, choice and grammar")
    if asked.regex is not None:
        return GrammarSource(field, f"start: {lark.regex(asked.regex)}")
    if asked.choice is not None:
        return GrammarSource(field, lark.one_of(asked.choice))
    if asked.grammar is not None:
        return GrammarSource(field, asked.grammar.removeprefix("\ufeff"))  # as read from a file
    value = checked_schema(field, {"type": "object"} if asked.json_object else asked.json)
    text = lark.json_value(value, asked.whitespace_pattern)
    return GrammarSource(field, f"start: {text}", is_json=True)

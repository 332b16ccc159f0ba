"""Reads which grammar a request asks for, in any of its spellings."""

import msgspec
from msgspec import Struct

from kvrelay_gateway.api import schema
from kvrelay_gateway.api.schema import GenerationBody, ResponseFormat, StructuredOutputs
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.structured import lark
from kvrelay_gateway.text.reasoning import Thinking

# Each top-level field, and the member of `structured_outputs` that means the same.
SPELLINGS = {
    "json": ("json_schema", "guided_json"),
    "regex": ("regex", "guided_regex"),
    "choice": ("choices", "guided_choice"),
    "grammar": ("grammar", "guided_grammar", "ebnf"),
}


class GrammarSource(Struct, frozen=True):
    """Not checked yet. `frame` is ours, in Lark; `body` is the client's, in Lark or GBNF."""

    field: str  # to blame
    body: str | None
    frame: str | None = None
    is_json: bool = False


def read_constraint(body: GenerationBody) -> GrammarSource | None:
    given = {
        field: StructuredOutputs(**{member: value})
        for member, fields in SPELLINGS.items()
        for field in fields
        if (value := getattr(body, field)) is not None
    }
    if body.structured_outputs is not None:
        given["structured_outputs"] = body.structured_outputs
    if body.response_format and body.response_format.type != "text":
        given["response_format"] = _from_response_format(body.response_format)
    if len(given) > 1:
        first, second, *_ = given
        raise bad_field(second, f"cannot be combined with {first}")
    return next((_source(*each) for each in given.items()), None)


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
    schema.check_depth(field, value, schema.MAX_SCHEMA_DEPTH)
    return value


def _from_response_format(format: ResponseFormat) -> StructuredOutputs:
    if format.type == "json_object":
        return StructuredOutputs(json_object=True)
    if format.json_schema is None or format.json_schema.schema is None:
        raise bad_field("response_format", "json_schema needs json_schema.schema")
    return StructuredOutputs(json=format.json_schema.schema)


def _source(field: str, asked: StructuredOutputs) -> GrammarSource:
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

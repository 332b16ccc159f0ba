"""What a request's grammar is made from: its constraint, and any reasoning and calls around it."""

from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from kvrelay_gateway import limits
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.formats.families import CALL_FORMATS
from kvrelay_gateway.formats.reasoning import THINK, ReasoningFormat, Thinking
from kvrelay_gateway.input.structured import lark

JsonSchema = dict[str, Any] | str | bool
Choices = Annotated[list[str], Meta(min_length=1, max_length=2**16)]
ANY_ARGUMENTS = '{"type":"object"}'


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


class ToolSchema(Struct, frozen=True):
    name: str
    parameters: str  # as JSON
    is_strict: bool


class Calls(Struct, frozen=True):
    """The tool calls that a reply may make."""

    format: str
    tools: tuple[ToolSchema, ...]
    is_parallel: bool
    is_required: bool


class GrammarSource(Struct, frozen=True):
    """Nothing in it is checked yet. Equal sources make equal grammars."""

    field: str  # to blame for the body
    body: str | None  # the client's own constraint: Lark or GBNF, or with `is_json` a schema
    is_json: bool = False
    whitespace_pattern: str | None = None
    thinking: Thinking = Thinking.NO
    reasoning: str = THINK.name
    calls: Calls | None = None

    @property
    def texts(self) -> list[str]:
        tools = self.calls.tools if self.calls else ()
        return [self.body or "", self.whitespace_pattern or "", *(x.parameters for x in tools)]

    @property
    def is_lazy(self) -> bool:
        """Says whether the reply is free text, in which only the calls are held to a grammar."""
        if not self.calls or self.calls.is_required or self.body is not None:
            return False
        # A trigger would miss some ways to begin a call that has no opener.
        is_strict = any(each.is_strict for each in self.calls.tools)
        return bool(CALL_FORMATS[self.calls.format].opener) or not is_strict

    def loosened(self) -> Self:
        """Returns one in which the tools that are not strict take any arguments."""
        if not self.calls:
            return self
        tools = (
            x if x.is_strict else replace(x, parameters=ANY_ARGUMENTS) for x in self.calls.tools
        )
        return replace(self, calls=replace(self.calls, tools=tuple(tools)))


def frame_reply(
    constraint: GrammarSource | None,
    thinking: Thinking,
    reasoning: ReasoningFormat,
    calls: Calls | None,
) -> GrammarSource | None:
    """Puts reasoning before the constraint, and tool calls beside it."""
    if calls and calls.is_required:
        if constraint and not constraint.is_json:
            raise bad_field(constraint.field, "cannot be combined with a required tool call")
        constraint = None  # a JSON format is for an answer, and this reply is none
    if not constraint and not calls:
        return None
    source = constraint or GrammarSource("tools", None)
    return replace(source, thinking=thinking, reasoning=reasoning.name, calls=calls)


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
    return GrammarSource(field, msgspec.json.encode(value).decode(), True, asked.whitespace_pattern)

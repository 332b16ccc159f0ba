"""A chat request's tools: what the template is shown, what is enforced, and what is parsed."""

from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from kvrelay_gateway import limits
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.formats.calls.arguments import TaggedArguments
from kvrelay_gateway.formats.calls.format import CallFormat
from kvrelay_gateway.formats.calls.parser import CUSTOM_INPUT, CallRules
from kvrelay_gateway.formats.calls.types import parameter_types
from kvrelay_gateway.input.messages import (
    Conversation,
    CustomTool,
    Function,
    NamedChoice,
    Tool,
    ToolCall,
)
from kvrelay_gateway.input.structured.lark import Schema
from kvrelay_gateway.input.structured.sources import Calls, GrammarSource, ToolSchema

PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ToolPlan(NamedTuple):
    parsed: CallRules | None = None
    enforced: Calls | None = None


def shown_tools(conversation: Conversation) -> list[dict[str, Any]]:
    """They are shown whatever `tool_choice` says, so that changing it keeps the cache."""
    tools = []
    for function in _functions(conversation).values():
        limits.check_depth("tools", function.parameters, limits.MAX_SCHEMA_DEPTH)
        fields = {"name": function.name, "description": function.description or ""}
        parameters = function.parameters or {"type": "object", "properties": {}}
        tools.append({"type": "function", "function": fields | {"parameters": parameters}})
    return tools


def plan_tools(
    conversation: Conversation, format: CallFormat, constraint: GrammarSource | None
) -> ToolPlan:
    functions, choice = _functions(conversation), conversation.tool_choice
    is_parallel = conversation.parallel_tool_calls
    if isinstance(choice, NamedChoice):
        allowed = choice.allowed_tools
        named = allowed.tools if allowed else [Tool(choice.function, choice.custom)]
        names = [_as_function(each, "tool_choice").name for each in named]
        if unknown := [name for name in names if name not in functions]:
            raise bad_field("tool_choice", f"{unknown[0]!r} is not among the tools")
        functions = {name: functions[name] for name in names}
        choice, is_parallel = (allowed.mode, is_parallel) if allowed else ("required", False)
    if choice == "required" and not functions:
        raise bad_field("tool_choice", "is required, but there are no tools")
    if choice == "none" or not functions:
        return ToolPlan()

    is_required = choice == "required"
    schemas = {name: _parameters(function) for name, function in functions.items()}
    needs_types = isinstance(format.arguments, TaggedArguments)
    rules = CallRules(
        format=format,
        functions={name: parameter_types(x) if needs_types else {} for name, x in schemas.items()},
        custom_names=frozenset(each.custom.name for each in conversation.tools if each.custom),
        is_parallel=is_parallel,
        is_required=is_required,
        # An answer in JSON must not be mistaken for a call, where tags can tell them apart.
        reads_bare_json=not format.opener or not (constraint and constraint.is_json),
    )
    # A JSON format leaves the model free to call a tool instead. Any other covers the whole text.
    if constraint and not constraint.is_json and not is_required:
        return ToolPlan(rules)
    tools = tuple(
        ToolSchema(name, msgspec.json.encode(schema).decode(), bool(functions[name].strict))
        for name, schema in schemas.items()
    )
    return ToolPlan(rules, Calls(format.name, tools, is_parallel, is_required))


def _functions(conversation: Conversation) -> dict[str, Function]:
    functions = {x.name: x for x in (_as_function(tool, "tools") for tool in conversation.tools)}
    if len(functions) < len(conversation.tools):
        raise bad_field("tools", "two have the same name")
    return functions


def _as_function(tool: Tool, field: str) -> Function:
    if tool.custom:
        return _custom_as_function(tool.custom)
    if not tool.function:
        raise bad_field(field, "needs the field function, or custom")
    return tool.function


def _custom_as_function(tool: CustomTool) -> Function:
    """Models know only functions, so it is shown as one with a single string argument."""
    format, text = tool.format or {}, {"type": "string"}
    grammar = format.get("grammar", format)  # Chat Completions nests what Responses does not
    if isinstance(grammar, dict) and (definition := grammar.get("definition")):
        text["description"] = f"It must match this {grammar.get('syntax')} grammar:\n{definition}"
    parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
    return Function(tool.name, tool.description, parameters)


def _parameters(function: Function) -> Schema:
    if not function.parameters:
        return NO_ARGUMENTS
    if function.parameters.get("type", "object") != "object":
        if function.strict:
            raise bad_field("tools", f"the parameters of {function.name} must be of type object")
        return {"type": "object"}
    parameters = function.parameters | {"type": "object"}
    # A function cannot use arguments that it does not declare, and small models like to add some.
    declared, required = parameters.get("properties"), parameters.get("required", [])
    is_plain = isinstance(declared, dict) and parameters.keys() <= PLAIN_KEYWORDS
    if (
        is_plain
        and isinstance(required, list)
        and all(isinstance(each, str) and each in parameters["properties"] for each in required)
    ):
        parameters["additionalProperties"] = False
    return parameters


def past_call(call: ToolCall) -> dict[str, Any]:
    """Templates expect the arguments as an object, and OpenAI's clients send them as text.

    What is no object, as when a reply was cut short, must not end the conversation for good.
    """
    if call.custom:
        name, arguments = call.custom.name, {CUSTOM_INPUT: call.custom.input}
    elif call.function:
        name, arguments = call.function.name, call.function.arguments or {}
    else:
        raise bad_field("messages", "a tool call needs the field function, or custom")
    if isinstance(arguments, str):
        with suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
    if not isinstance(arguments, dict):
        arguments = {"malformed_arguments": arguments}
    limits.check_depth("messages", arguments, limits.MAX_SCHEMA_DEPTH)
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}

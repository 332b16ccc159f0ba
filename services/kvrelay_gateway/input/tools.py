"""A chat request's tools: what the template is shown, what is enforced, and what is parsed."""

from typing import Any, NamedTuple

import msgspec

from kvrelay_gateway import limits
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.formats.tool_calls import CallFormat, CallRules
from kvrelay_gateway.input.messages import Conversation, Function, NamedChoice, ToolCall
from kvrelay_gateway.input.structured.lark import Calls, Schema
from kvrelay_gateway.input.structured.sources import GrammarSource

PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ToolPlan(NamedTuple):
    parsed: CallRules | None = None
    enforced: Calls | None = None


def shown_tools(conversation: Conversation) -> list[dict[str, Any]]:
    tools = []
    for function in _functions(conversation).values():
        limits.check_depth("tools", function.parameters, limits.MAX_SCHEMA_DEPTH)
        fields = {"name": function.name, "description": function.description or ""}
        parameters = function.parameters or {"type": "object", "properties": {}}
        tools.append({"type": "function", "function": fields | {"parameters": parameters}})
    return [] if conversation.tool_choice == "none" else tools


def plan_tools(
    conversation: Conversation, format: CallFormat, constraint: GrammarSource | None
) -> ToolPlan:
    functions, choice = _functions(conversation), conversation.tool_choice
    is_named = isinstance(choice, NamedChoice)
    if isinstance(choice, NamedChoice):
        if (name := choice.function.name) not in functions:
            raise bad_field("tool_choice", f"{name!r} is not among the tools")
        functions = {name: functions[name]}
    if choice == "required" and not functions:
        raise bad_field("tool_choice", "is required, but there are no tools")
    if choice == "none" or not functions:
        return ToolPlan()

    is_required, is_parallel = choice != "auto", conversation.parallel_tool_calls and not is_named
    rules = CallRules(
        names=frozenset(functions),
        is_parallel=is_parallel,
        is_required=is_required,
        # An answer in JSON must not be mistaken for a call, where tags can tell them apart.
        reads_bare_json=format is CallFormat.LLAMA or not (constraint and constraint.is_json),
    )
    # A JSON format leaves the model free to call a tool instead. Any other covers the whole text.
    is_strict = any(each.strict for each in functions.values())
    if not (is_required or (constraint.is_json if constraint else is_strict)):
        return ToolPlan(rules)
    parameters = {
        name: _parameters(function) if is_required or function.strict else {"type": "object"}
        for name, function in functions.items()
    }
    return ToolPlan(rules, Calls(format, parameters, is_parallel, is_required))


def _functions(conversation: Conversation) -> dict[str, Function]:
    functions = {tool.function.name: tool.function for tool in conversation.tools}
    if len(functions) < len(conversation.tools):
        raise bad_field("tools", "two have the same name")
    return functions


def _parameters(function: Function) -> Schema:
    if not function.parameters:
        return NO_ARGUMENTS
    if function.parameters.get("type", "object") != "object":
        raise bad_field("tools", f"the parameters of {function.name} must be of type object")
    parameters = function.parameters | {"type": "object"}
    # A function cannot use arguments that it does not declare, and small models like to add some.
    declared, required = parameters.get("properties"), parameters.get("required", [])
    is_plain = isinstance(declared, dict) and parameters.keys() <= PLAIN_KEYWORDS
    if (
        is_plain
        and isinstance(required, list)
        and all(each in list(declared or ()) for each in required)
    ):
        parameters["additionalProperties"] = False
    return parameters


def past_call(call: ToolCall) -> dict[str, Any]:
    """Templates expect the arguments as an object, and OpenAI's clients send them as text."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            problem = f"the arguments of a call to {call.function.name!r:.80} are no JSON object"
            raise bad_field("messages", f"{problem}: {error}") from error
    limits.check_depth("messages", arguments, limits.MAX_SCHEMA_DEPTH)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}

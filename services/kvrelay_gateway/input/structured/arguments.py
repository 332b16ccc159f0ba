"""The grammar of a call's arguments, in each of the syntaxes of `formats/calls/arguments.py`."""

import re
from collections.abc import Callable
from typing import Any

from kvrelay_gateway.formats.calls.arguments import QuotedArguments, Syntax, TaggedArguments
from kvrelay_gateway.formats.calls.types import ANY_TYPE, STRING, Types, allowed_types
from kvrelay_gateway.input.structured.lark import (
    ANY_TEXT,
    Rules,
    Schema,
    either,
    json_value,
    quote,
    regex,
)
from kvrelay_gateway.input.structured.schemas.logic import MAX_DEPTH, own_types
from kvrelay_gateway.input.structured.schemas.references import DEFINITIONS
from kvrelay_gateway.input.structured.schemas.rewriting import EnforceableSchema

NOT_IN_FORMAT = "this model does not write its arguments as JSON"

_CONTAINERS: Types = frozenset({"object", "array"})
_ONLY_IN_JSON = {"allOf", "anyOf", "$ref", "patternProperties", "minProperties", "maxProperties"}
_ONLY_IN_JSON |= {"prefixItems", "additionalItems"}
_OTHER_KEY = "/[A-Za-z0-9_][A-Za-z0-9_. -]{0,127}/"
_NOT_BARE = re.compile(r'"([ "]|.*[:,{}\[\]<])')  # a literal key that needs its quotes
# A string in tags that looked like one of these would be read as that type.
_LOOKS = {
    "number": r"/\s*-?[0-9][0-9.eE+-]*\s*/",
    "object": r"/\s*\{(?s:.*)/",
    "array": r"/\s*\[(?s:.*)/",
}


def arguments(rules: Rules, syntax: Syntax, schema: EnforceableSchema) -> str:
    if isinstance(syntax, TaggedArguments):
        return _Tagged(rules, schema, syntax).arguments()
    if isinstance(syntax, QuotedArguments):
        return _Quoted(rules, schema, syntax).arguments()
    return json_value(schema.whole(schema.root | {"type": "object"}))


class _Writer:
    """Its methods return None for what no value matches."""

    def __init__(self, rules: Rules, schema: EnforceableSchema) -> None:
        self._rules, self._schema = rules, schema

    def _target(self, schema: Schema) -> Any:
        return self._schema.definitions[schema["$ref"].removeprefix(DEFINITIONS)]

    def _root(self) -> Schema:
        root = self._schema.root
        if root.keys() == {"$ref", "type"} and isinstance(target := self._target(root), dict):
            return target
        return root

    def _types(self, schema: Any) -> Types:
        root = {"$defs": self._schema.definitions}
        return frozenset() if schema is False else allowed_types(schema, root)

    def _json(self, schema: Any, types: Types) -> str | None:
        narrowed = {"allOf": [schema, {"type": sorted(types)}]}
        return json_value(self._schema.whole(narrowed)) if types else None

    def _strings(self, schema: Any, depth: int = 0) -> str | None:
        """Returns a terminal for the text of the schema's strings, without quotes or escapes."""
        if isinstance(schema, bool):
            return ANY_TEXT if schema else None
        if "string" not in own_types(schema) or depth > MAX_DEPTH:
            return None
        inner = [*schema.get("allOf", ()), *([self._target(schema)] if "$ref" in schema else ())]
        parts = [self._strings(each, depth + 1) for each in inner]
        if "anyOf" in schema:
            parts.append(either(*(self._strings(each, depth + 1) for each in schema["anyOf"])))
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            parts.append(either(*(quote(each) for each in values if isinstance(each, str))))
        if "minLength" in schema or "maxLength" in schema:
            parts.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if pattern := schema.get("pattern"):
            parts.append(_containing(pattern))
        if None in parts:
            return None
        return f"({' & '.join(filter(None, parts))})" if parts else ANY_TEXT

    def _members(
        self, schema: Schema, member: Callable[[str, Any], str | None], comma: str = ""
    ) -> str | None:
        """`member` takes a key's terminal and its schema. Keys come in the schema's order."""
        self._give_up_on(_ONLY_IN_JSON | {"const", "enum"}, schema)
        others = "patternProperties" in schema or schema.get("additionalProperties", True)
        required, named = schema.get("required", []), schema.get("properties", {})
        named = named | {key: others for key in required if key not in named}
        other_key = f"({_OTHER_KEY} & ~({either(*map(quote, named))}))" if named else _OTHER_KEY
        # `first` is all the members from some key on, and `rest` the same after an earlier one.
        first = rest = '""'
        if other := member(other_key, others):
            other = self._rules.rule(other)
            rest = f"({comma} {other})*"
            first = f"({other} {rest})?"
        for key, each in reversed(named.items()):
            if written := member(quote(key), each):
                written, optional = self._rules.rule(written), "" if key in required else "?"
                first = self._rules.rule(f"{written} {rest}" + (f" | {first}" if optional else ""))
                rest = self._rules.rule(f"({comma} {written}){optional} {rest}")
            elif key in required:
                return None
        return first

    def _give_up_on(self, keywords: set[str], schema: Schema) -> None:
        for keyword in sorted(keywords & schema.keys()):
            self._schema.give_up(keyword, self._schema.path_of(schema), NOT_IN_FORMAT)

    def _or_any(self, written: str | None, anything: Callable[[], str | None]) -> str:
        if written is None:
            self._schema.give_up("required", "#", "no arguments match")
        return written or anything() or ""


class _Tagged(_Writer):
    def __init__(self, rules: Rules, schema: EnforceableSchema, syntax: TaggedArguments) -> None:
        super().__init__(rules, schema)
        self._syntax = syntax

    def arguments(self) -> str:
        written = self._members(self._root(), self._member)
        return self._or_any(written, lambda: self._members({}, self._member))

    def _member(self, key: str, schema: Any) -> str | None:
        rules, syntax, types = self._rules, self._syntax, self._types(schema)
        as_text = as_json = None
        strings = self._strings(schema) if "string" in types else None
        if strings:
            if types != ANY_TYPE:
                strings += "".join(f" & ~{_LOOKS[x]}" for x in sorted(types & _LOOKS.keys()))
            as_text = rules.through(syntax.value_close, strings, syntax.padding)
        if types != ANY_TYPE or strings != ANY_TEXT:
            value = self._json(schema, types - STRING)
            if schema == {"type": "boolean"}:
                value = either(value, '"True"', '"False"')
            as_json = value and f"{value} {rules.literal(syntax.padding + syntax.value_close)}"
        if not (value := either(as_text, as_json)):
            return None
        return f"{_keyed(rules, syntax.key_open, key, syntax.key_close + syntax.padding)} {value}"


class _Quoted(_Writer):
    def __init__(self, rules: Rules, schema: EnforceableSchema, syntax: QuotedArguments) -> None:
        super().__init__(rules, schema)
        self._quote = syntax.quote
        self._written: dict[str, str] = {}  # the rules of schemas that may contain themselves

    def arguments(self) -> str:
        return self._or_any(self._object(self._root()), lambda: self._object({}))

    def _value(self, schema: Any) -> str | None:
        if schema is False:
            return None
        schema = {} if schema is True else schema
        if schema.keys() <= {"$ref"}:
            return self._recursive(schema)
        if schema.keys() - {"type"} == {"anyOf"}:
            shared = {"type": schema["type"]} if "type" in schema else {}
            branches = (shared | x if isinstance(x, dict) else x for x in schema["anyOf"])
            return either(*map(self._value, branches))
        return self._of_types(schema, self._types(schema))

    def _recursive(self, schema: Schema) -> str:
        if (key := schema.get("$ref", "")) not in self._written:
            name = self._written[key] = self._rules.rule()
            body = self._value(self._target(schema)) if key else self._of_types({}, ANY_TYPE)
            self._rules.rule(self._or_any(body, lambda: self._value(True)), name)
        return self._written[key]

    def _of_types(self, schema: Schema, types: Types) -> str | None:
        strings = self._strings(schema) if "string" in types else None
        opening = self._rules.literal(self._quote)
        return either(
            strings and f"{opening} {self._rules.through(self._quote, strings)}",
            self._json(schema, types - STRING - _CONTAINERS),
            self._object(schema) if "object" in types else None,
            self._array(schema) if "array" in types else None,
        )

    def _object(self, schema: Schema) -> str | None:
        def member(key: str, each: Any) -> str | None:
            value, marks = self._value(each), self._quote if _NOT_BARE.match(key) else ""
            return value and f"{_keyed(self._rules, marks, key, f'{marks}:')} {value}"

        # The template shows keys in sorted order, which is therefore the one that the model uses.
        self._give_up_on(_ONLY_IN_JSON | {"const", "enum"}, schema)
        named = schema.get("properties", {})
        in_order = {key: named[key] for key in sorted(named, key=str.lower)}
        members = self._members(schema | {"properties": in_order}, member, '","')
        return members and f'"{{" {members} "}}"'

    def _array(self, schema: Schema) -> str | None:
        self._give_up_on(_ONLY_IN_JSON | {"const", "enum"}, schema)
        items, least, most = (
            schema.get("items", True),
            schema.get("minItems", 0),
            schema.get("maxItems"),
        )
        if isinstance(items, list):
            self._give_up_on({"items"}, schema)
        is_uniform = not isinstance(items, list) and "prefixItems" not in schema
        if most == 0 or not (item := self._value(items if is_uniform else True)):
            return None if least else '"[" "]"'
        item = self._rules.rule(item)
        more = (
            f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}' if most != 1 else ""
        )
        return f'"[" ({item} {more}){"" if least else "?"} "]"'


def _keyed(rules: Rules, before: str, key: str, after: str) -> str:
    return f"{rules.literal(before)} {rules.terminal(key)} {rules.literal(after)}"


def _containing(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and a terminal must match all of it."""
    before = "" if pattern.startswith("^") else ANY_TEXT
    is_anchored = pattern.endswith("$") and not pattern.endswith("\\$")
    core = regex(f"(?:{pattern.removeprefix('^')[: -1 if is_anchored else None]})")
    return f"({before} {core} {'' if is_anchored else ANY_TEXT})"

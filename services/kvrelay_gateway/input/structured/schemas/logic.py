"""What `not`, `if` and `oneOf` need: a schema's complement, and whether two schemas overlap.

Both may know too little, and neither is ever wrong: no valid value is in a complement, and schemas
that are called disjoint share no value.
"""

import re
from collections.abc import Iterator
from typing import Any

from kvrelay_gateway.formats.calls.types import ANY_TYPE, Types, type_of
from kvrelay_gateway.input.structured.lark import Schema
from kvrelay_gateway.input.structured.schemas.references import FlatSchema

MAX_DEPTH = 6  # a schema may refer to itself

# For each bound: the type that it applies to, the opposite bound, and what to add to its value.
_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}


class Complement:
    """A value that matches any of `ways` is invalid. With `is_exact`, no other value is."""

    def __init__(self, schema: Any, flat: FlatSchema) -> None:
        self.is_exact, self._flat = True, flat
        self.ways = self._of(schema, 0)

    def _of(self, schema: Any, depth: int) -> list[Any]:
        if isinstance(schema, bool):
            return [] if schema else [True]
        if depth == MAX_DEPTH:
            self.is_exact = False
            return []
        return [way for each in schema for way in self._breaking(schema, each, depth + 1)]

    def _breaking(self, schema: Schema, keyword: str, depth: int) -> Iterator[Any]:
        value = schema[keyword]
        if keyword == "type":
            self.is_exact &= "integer" not in value or "number" in value
            yield from ({"type": each} for each in sorted(ANY_TYPE - own_types({keyword: value})))
        elif keyword in ("const", "enum"):
            yield from self._other_than([value] if keyword == "const" else value)
        elif keyword == "required":
            yield from ({"type": "object", "properties": {name: False}} for name in value)
        elif keyword == "properties":
            for name, each in value.items():
                if ways := self._of(each, depth):
                    properties = {name: {"anyOf": ways}}
                    yield {"type": "object", "properties": properties, "required": [name]}
        elif keyword in _OPPOSITES and not isinstance(value, bool):
            kind, opposite, step = _OPPOSITES[keyword]
            if not step or value + step >= 0:
                yield {"type": kind, opposite: value + step}
        elif keyword == "not":
            yield value
        elif keyword in ("$ref", "allOf"):
            for each in value if keyword == "allOf" else [self._flat.resolved(schema)]:
                yield from self._of(each, depth)
        elif keyword in ("anyOf", "oneOf"):
            self.is_exact &= keyword == "anyOf"
            if all(parts := [self._of(each, depth) for each in value]):
                yield {"allOf": [{"anyOf": ways} for ways in parts]}
        else:
            self.is_exact = False
            is_uniform = keyword == "items" and isinstance(value, dict)
            if is_uniform and "prefixItems" not in schema and (ways := self._of(value, depth)):
                yield {"type": "array", "minItems": 1, "prefixItems": [{"anyOf": ways}]}

    def _other_than(self, values: list[Any]) -> Iterator[Schema]:
        kinds = set(map(type_of, values))
        self.is_exact &= kinds <= {"string", "boolean", "null"}
        yield from ({"type": each} for each in sorted(ANY_TYPE - kinds))
        if "boolean" in kinds:
            yield from ({"const": x} for x in (True, False) if not any(x is y for y in values))
        if words := [each for each in values if isinstance(each, str)]:
            yield {"type": "string", "pattern": _none_of(words)}


def are_disjoint(one: Any, other: Any, flat: FlatSchema, depth: int = 0) -> bool:
    if isinstance(one, bool) or isinstance(other, bool) or depth == MAX_DEPTH:
        return one is False or other is False
    if not (shared := own_types(one) & own_types(other)):
        return True
    values, others = _values(one), _values(other)
    if values is not None and others is not None:
        return not any(each in others for each in values)

    def apart(first: Any, second: Any) -> bool:
        return are_disjoint(first, second, flat, depth + 1)

    required = {*one.get("required", ()), *other.get("required", ())}
    if shared == {"object"} and any(apart(_member(one, x), _member(other, x)) for x in required):
        return True
    for first, second in (one, other), (other, one):
        parts = [flat.resolved(first)] if "$ref" in first else first.get("allOf", [])
        branches = first.get("anyOf") or first.get("oneOf")
        if parts or branches:  # with the sides swapped, the next level takes the other apart
            is_apart = any(apart(second, each) for each in parts)
            return is_apart or bool(branches and all(apart(second, each) for each in branches))
    return False


def own_types(schema: Schema) -> Types:
    """Returns those that its own `type`, `const` and `enum` allow."""
    named = schema.get("type", ANY_TYPE)
    kinds = {
        "number" if x == "integer" else x for x in ([named] if isinstance(named, str) else named)
    }
    values = _values(schema)
    return ANY_TYPE & kinds & (ANY_TYPE if values is None else set(map(type_of, values)))


def _values(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _member(schema: Schema, name: str) -> Any:
    """Returns a schema that the property must match, if it is there."""
    unnamed = "patternProperties" in schema or schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(name, unnamed)


def _none_of(words: list[str]) -> str:
    """Any other string leaves the words' common starts somewhere, or stops short of a word."""
    following: dict[str, set[str]] = {}
    for word in words:
        for at in range(len(word) + 1):
            following.setdefault(word[:at], set()).update(word[at : at + 1])
    ways = []
    for start, chars in following.items():
        other = f"[^{re.escape(''.join(sorted(chars)))}]" if chars else r"[\s\S]"
        ways.append(rf"{re.escape(start)}({other}[\s\S]*){'' if start in words else '?'}")
    return f"^({'|'.join(ways)})$"

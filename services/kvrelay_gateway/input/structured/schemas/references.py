"""The first pass: it drops what constrains nothing, and gathers all that is referred to."""

from collections.abc import Callable
from typing import Any

from referencing import Registry
from referencing.jsonschema import DRAFT202012, specification_with

from kvrelay_gateway.input.structured.lark import Schema

DEFINITIONS = "#/$defs/"

# The keywords that constrain a value, by what each holds.
SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "not"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "if", "then", "else"),
}
MAPS_OF_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
_DATA = {
    *("type", "const", "enum", "required", "dependentRequired", "pattern", "format", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties"),
    *("$dynamicRef", "$recursiveRef"),
}

# It is given a keyword, the path of its schema, and why. If it returns, the keyword is dropped.
GiveUp = Callable[[str, str, str], None]


class FlatSchema:
    """Every reference in it is to one of `definitions`. No schema is ever fetched."""

    def __init__(self, schema: Schema, give_up: GiveUp) -> None:
        self.definitions: dict[str, Any] = {}
        self.paths: dict[str, str] = {}  # by which the client knows each definition
        self._give_up = give_up
        self._names: dict[int, str] = {}
        self._found: list[tuple[str, Any]] = []
        self._dialect = specification_with(str(schema.get("$schema")), default=DRAFT202012)
        self._root = self._dialect.create_resource(schema)
        self.root: Schema = self._flatten(schema, "#", ())
        for name, target in self._found:  # which grows meanwhile
            self.definitions[name] = self._flatten(target.contents, self.paths[name], (target,))

    def resolved(self, schema: Any) -> Any:
        """Returns what a reference stands for, or anything else as it is."""
        if isinstance(schema, dict) and "$ref" in schema:
            return self.definitions[schema["$ref"].removeprefix(DEFINITIONS)]
        return schema

    def _flatten(self, schema: Any, path: str, scopes: tuple[Any, ...]) -> Any:
        """`scopes` holds the reference's target that it is in, if any, and then its ancestors."""
        if isinstance(schema, list):
            return [self._flatten(each, f"{path}/{at}", scopes) for at, each in enumerate(schema)]
        if not isinstance(schema, dict):
            return schema
        flat: Schema = {}
        inner = (*scopes, schema)
        for keyword, value in schema.items():
            if keyword in SCHEMAS:
                flat[keyword] = self._flatten(value, f"{path}/{keyword}", inner)
            elif keyword in MAPS_OF_SCHEMAS and isinstance(value, dict):
                flat[keyword] = {
                    name: self._flatten(each, f"{path}/{keyword}/{name}", inner)
                    for name, each in value.items()
                }
            elif keyword in _DATA or keyword in MAPS_OF_SCHEMAS:
                flat[keyword] = value
            elif keyword == "$ref" and (name := self._name(value, path, inner)):
                flat[keyword] = DEFINITIONS + name
        return flat

    def _name(self, reference: str, path: str, scopes: tuple[Any, ...]) -> str | None:
        first, *rest = scopes
        try:
            if isinstance(first, dict):
                resolver = Registry().resolver_with_root(self._root)
            else:
                resolver, rest = first.resolver, rest[1:]
            for each in rest:  # any may have an id, to which references inside it are relative
                resolver = resolver.in_subresource(self._dialect.create_resource(each))
            target = resolver.lookup(reference)
        except Exception:  # a malformed schema can make the library raise anything
            self._give_up("$ref", path, f"{reference!r:.200} is not in this schema")
            return None
        if id(target.contents) not in self._names:
            name = self._names[id(target.contents)] = f"d{len(self._names)}"
            self.paths[name] = reference
            self._found.append((name, target))
        return self._names[id(target.contents)]

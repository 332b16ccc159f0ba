"""The second pass: it says in llguidance's keywords what the others mean."""

import re
import time
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from kvrelay.grammar import GrammarError
from kvrelay_gateway.formats.calls.types import ANY_TYPE
from kvrelay_gateway.input.structured.lark import Schema, json_value, quote
from kvrelay_gateway.input.structured.schemas import formats
from kvrelay_gateway.input.structured.schemas.logic import Complement, are_disjoint, own_types
from kvrelay_gateway.input.structured.schemas.references import FlatSchema

SEARCH_SECONDS = 1  # for the part of a schema that llguidance refuses

_NESTING = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf"}
_AS_THEY_ARE = {
    *("$ref", "type", "const", "enum", "multipleOf", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
}
_ONLY_FOR = {
    "uniqueItems": "array",
    "contains": "array",
    "unevaluatedItems": "array",
    "unevaluatedProperties": "object",
    "propertyNames": "object",
    "pattern": "string",
    "format": "string",
}
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
_NAMING = "properties", "patternProperties", "prefixItems"
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"}


class EnforceableSchema:
    """If it is strict, it raises GrammarError for what cannot be enforced."""

    def __init__(self, schema: Schema, *, is_strict: bool) -> None:
        self.is_strict = is_strict
        self._parts: list[tuple[str, Schema]] = []  # with the path of each
        self._flat = flat = FlatSchema(schema, self.give_up)
        self.root: Schema = self._rewrite(flat.root, "#")
        self.definitions = {
            name: self._rewrite(each, flat.paths[name]) for name, each in flat.definitions.items()
        }

    def whole(self, part: Schema | None = None) -> Schema:
        """Returns the root or a part of it, with the definitions if it needs any."""
        part = self.root if part is None else part
        return part | {"$defs": self.definitions} if '"$ref"' in quote(part) else part

    def path_of(self, part: Schema) -> str:
        return next((path for path, each in self._parts if each is part), "#")

    def give_up(self, keyword: str, path: str, reason: str = "") -> None:
        if self.is_strict:
            because = f": {reason}" if reason else ""
            raise GrammarError(f"{keyword} at {path[:300]} cannot be enforced{because}")

    def check(self) -> None:
        """Finds the smallest parts that llguidance refuses, and gives up on them."""
        deadline = time.monotonic() + SEARCH_SECONDS
        parts = sorted(self._parts, key=lambda x: ('"$ref"' in (text := quote(x[1])), len(text)))
        while error := _compile_error(self.whole()):
            failing = [
                (path, part, its)
                for path, part in parts
                if time.monotonic() < deadline and (its := _compile_error(self.whole(part)))
            ]
            # A part that nothing matches does harm only inside the one that gives this error.
            outer = next((path for path, _, its in failing if its == error), "#")
            inside = (each for each in failing if f"{each[0]}/".startswith(f"{outer}/"))
            path, part, error = next(inside, ("#", self.root, error))
            without = ((x, {k: v for k, v in part.items() if k != x}) for x in reversed(part))
            keyword = next((x for x, rest in without if not _compile_error(self.whole(rest))), None)
            self.give_up(keyword or "the schema", path, error)
            for each in [keyword] if keyword else list(part):
                del part[each]

    def _rewrite(self, schema: Any, path: str) -> Any:
        if isinstance(schema, list):
            return [self._rewrite(each, f"{path}/{at}") for at, each in enumerate(schema)]
        if not isinstance(schema, dict):
            return schema
        rewritten: Schema = {}
        conditions: list[Any] = []
        for keyword, value in schema.items():
            try:
                if keyword in _ONLY_FOR and _ONLY_FOR[keyword] not in own_types(schema):
                    continue
                if keyword in _NESTING:
                    rewritten[keyword] = self._rewrite(value, f"{path}/{keyword}")
                elif keyword in ("properties", "patternProperties"):
                    rewritten[keyword] = {
                        name: self._rewrite(each, f"{path}/{keyword}/{name}")
                        for name, each in value.items()
                    }
                elif _is_known(keyword, value):
                    rewritten[keyword] = value
                else:
                    meant = self._meaning(schema, keyword, value, path)
                    conditions += [self._rewrite(each, f"{path}/{keyword}") for each in meant]
            except (AttributeError, LookupError, TypeError):
                self.give_up(keyword, path, "it is malformed")
        for condition in conditions:
            _add_condition(rewritten, condition)
        self._parts.append((path, rewritten))
        return rewritten

    def _meaning(self, schema: Schema, keyword: str, value: Any, path: str) -> Iterator[Any]:
        """Yields simpler schemas, all of which a value must match."""
        match keyword:
            case "format" if value in formats.PATTERNS:
                yield {"pattern": formats.PATTERNS[value]}
            case "format" | "required" | "then" | "else":  # a `required` flag is of draft 3
                pass
            case "uniqueItems" if not value or schema.get("maxItems", 2) < 2:
                pass
            case "unevaluatedProperties" | "unevaluatedItems" if value in (True, {}):
                pass
            case "unevaluatedProperties" | "unevaluatedItems" if not _COMBINING & schema.keys():
                named = {x: schema[x] for x in _NAMING if x in schema}
                if _UNEVALUATED[keyword] not in schema:
                    yield named | {_UNEVALUATED[keyword]: value}
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                for name, needed in value.items():
                    then = {"required": needed} if isinstance(needed, list) else needed
                    present = {"allOf": [{"required": [name]}, then]}
                    yield {"anyOf": [{"properties": {name: False}}, present]}
            case "propertyNames":
                yield from self._property_names(self._flat.resolved(value), path)
            case "not":
                if (invalid := self._complement(value, keyword, path)) is not None:
                    yield invalid
            case "if" if "then" in schema or "else" in schema:
                if (invalid := self._complement(value, keyword, path)) is not None:
                    pairs = [value, schema.get("then", True)], [invalid, schema.get("else", True)]
                    yield {"anyOf": [{"allOf": each} for each in pairs]}
            case "if":
                pass
            case "oneOf":
                yield {"anyOf": self._exclusive_branches(schema, path)}
            case _:
                self.give_up(keyword, path)

    def _complement(self, schema: Any, keyword: str, path: str) -> Any:
        complement = Complement(schema, self._flat)
        if complement.is_exact or (self.is_strict and complement.ways):
            return {"anyOf": complement.ways} if complement.ways else False
        self.give_up(keyword, path)
        return None

    def _property_names(self, names: Any, path: str) -> Iterator[Schema]:
        limits = {} if names is True else {k: v for k, v in names.items() if k != "type"}
        if limits.keys() <= {"format"}:
            return
        if limits.keys() == {"enum"}:
            yield {"properties": dict.fromkeys(limits["enum"], True), "additionalProperties": False}
            return
        if limits.keys() <= {"minLength", "maxLength"}:
            lengths = f"{limits.get('minLength', 0)},{limits.get('maxLength', '')}"
            limits = {"pattern": rf"^[\s\S]{{{lengths}}}$"}
        if limits.keys() == {"pattern"}:
            yield {"patternProperties": {limits["pattern"]: True}, "additionalProperties": False}
        else:
            self.give_up("propertyNames", path)

    def _exclusive_branches(self, schema: Schema, path: str) -> list[Any]:
        """Returns those of its `oneOf`, each without the values that another would match too."""
        branches = schema["oneOf"]
        shared = {"type": schema.get("type", sorted(ANY_TYPE))}
        targets = [self._flat.resolved(each) for each in branches]
        typed = [shared | each if isinstance(each, dict) else each for each in targets]
        exclusive = []
        for at, branch in enumerate(typed):
            conditions = [branches[at]]
            for place, other in enumerate(typed):
                if place == at or are_disjoint(branch, other, self._flat):
                    continue
                ways, is_exact = self._ways_apart(branch, branches[place])
                if not is_exact and not (ways and self.is_strict):
                    self.give_up("oneOf", path, f"branches {at} and {place} may both match")
                    return list(branches)
                conditions.append({"anyOf": ways} if ways else False)
            exclusive.append({"allOf": conditions} if conditions[1:] else conditions[0])
        return exclusive

    def _ways_apart(self, branch: Any, other: Any) -> tuple[list[Any], bool]:
        """Returns ways for a value of `branch` not to match `other`, and whether they are all."""
        complement, other = Complement(other, self._flat), self._flat.resolved(other)
        ways = complement.ways
        if isinstance(branch, dict) and isinstance(other, dict):
            if other.get("additionalProperties") is False and "patternProperties" not in other:
                extra = [
                    x for x in branch.get("properties", ()) if x not in other.get("properties", ())
                ]
                ways += [{"type": "object", "required": [name]} for name in extra]
            ways = [each for each in ways if not are_disjoint(branch, each, self._flat)]
        # The grammar multiplies with the ways, so those that only add or omit a key are preferred.
        by_keys = [x for x in ways if x is not True and ("required" in x) != ("properties" in x)]
        return by_keys or ways, complement.is_exact and len(by_keys) in (0, len(ways))


def _is_known(keyword: str, value: Any) -> bool:
    return (
        keyword in _AS_THEY_ARE
        or keyword == "pattern"
        or (keyword == "required" and not isinstance(value, bool))
        or (keyword == "format" and value in formats.BUILT_IN)
    )


def _add_condition(schema: Schema, condition: Any) -> None:
    """A keyword that means the same beside any other needs no `allOf`."""
    keywords = condition.keys() if isinstance(condition, dict) else {"allOf"}
    if keywords <= {"anyOf", "pattern"} and not keywords & schema.keys():
        schema |= condition
    elif isinstance(others := schema.get("allOf", []), list):
        schema["allOf"] = [*others, condition]


def _compile_error(schema: Schema) -> str:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: {json_value(schema)}")
    return without_grammar(messages[0]) if is_error else ""


def without_grammar(error: str) -> str:
    """llguidance points into the Lark, which for a schema is ours and means nothing to a client."""
    error = re.split(r"\n +\d+ \| |\n +while processing", error)[0]
    error = re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: ", "", error)
    return " ".join(error.split())[:300]

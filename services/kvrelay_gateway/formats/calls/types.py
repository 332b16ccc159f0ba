"""The JSON types that a schema allows. Here an integer counts as a number."""

from contextlib import suppress
from functools import reduce
from itertools import islice
from typing import Any

Types = frozenset[str]

_NAMES = {str: "string", bool: "boolean", int: "number", float: "number"}
_NAMES |= {list: "array", dict: "object", type(None): "null"}
ANY_TYPE: Types = frozenset(_NAMES.values())
STRING: Types = frozenset({"string"})
MAX_BRANCHES = 64  # of one parameter's schema, which may refer to itself or to a huge one


def type_of(value: object) -> str:
    return _NAMES[type(value)]


def allowed_types(schema: Any, root: dict[str, Any]) -> Types:
    """`root` resolves references. A schema that says nothing of its type, or nonsense, has any."""
    found: set[str] = set()
    branches = [schema]
    for branch in islice(branches, MAX_BRANCHES):
        with suppress(AttributeError, LookupError, TypeError):
            if "const" in branch or "enum" in branch:
                values = [branch["const"]] if "const" in branch else branch["enum"]
                found.update(map(type_of, values[:MAX_BRANCHES]))
            elif kinds := branch.get("type"):
                found.update([kinds] if isinstance(kinds, str) else kinds[:MAX_BRANCHES])
            elif reference := branch.get("$ref"):
                branches.append(reduce(dict.__getitem__, reference.split("/")[1:], root))
            else:
                for keyword in ("anyOf", "oneOf", "allOf"):
                    branches += branch.get(keyword, [])[:MAX_BRANCHES]
    return ANY_TYPE & {"number" if each == "integer" else each for each in found} or ANY_TYPE


def parameter_types(schema: dict[str, Any]) -> dict[str | None, Types]:
    declared = schema.get("properties")
    named = [*declared.items()] if isinstance(declared, dict) else []
    others = None, schema.get("additionalProperties")
    return {key: allowed_types(each, schema) for key, each in (*named, others)}

"""A Python type as a JSON schema, and a document as that type."""

from typing import Any

import msgspec


def json_schema_of(kind: Any) -> dict[str, Any]:
    """Takes a pydantic model, or anything that msgspec knows, such as a dataclass."""
    schema: dict[str, Any] = (
        kind.model_json_schema() if _is_pydantic(kind) else msgspec.json.schema(kind)
    )
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:  # or a model could go on inventing keys
            each.setdefault("additionalProperties", False)
    return schema


def parse_as(kind: Any, text: str) -> Any:
    return (
        kind.model_validate_json(text)
        if _is_pydantic(kind)
        else msgspec.json.decode(text, type=kind)
    )


def _is_pydantic(kind: Any) -> bool:
    return hasattr(kind, "model_validate_json")

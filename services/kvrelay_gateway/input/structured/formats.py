"""Narrows the string formats in which llguidance allows what common parsers refuse.

It would write the 29th of February in any year, the year 0, and a leap second in any minute.
"""

from typing import Any

_LEAP_YEAR = r"([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = rf"({_YEAR}-(02-([01][0-9]|2[0-8])|(0[13-9]|1[0-2])-[0-9]{{2}})|{_LEAP_YEAR}-02-29)"
_TIME = r"[0-9]{2}:[0-9]{2}:[0-5][^z]*"
_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}

_MAPS_OF_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"
_DATA = "const", "enum", "default", "examples"


def narrow_formats(schema: Any) -> Any:
    if isinstance(schema, list):
        return [narrow_formats(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    narrowed: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            narrowed[keyword] = {name: narrow_formats(each) for name, each in value.items()}
        else:
            narrowed[keyword] = value if keyword in _DATA else narrow_formats(value)
    format, all_of = schema.get("format"), narrowed.get("allOf", [])
    if isinstance(format, str) and format in _PATTERNS and isinstance(all_of, list):
        narrowed["allOf"] = [*all_of, {"pattern": _PATTERNS[format]}]
    return narrowed

"""JSON schemas of many kinds. Each bounds its length, so that even a random model finishes."""


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def text(most=6, **more):
    return {"type": "string", "maxLength": most, **more}


def integer(low=0, high=999):
    return {"type": "integer", "minimum": low, "maximum": high}


def list_of(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def formatted(format):
    return {"type": "string", "format": format}


FLAG = {"type": "boolean"}
POINT = record(x=integer(-9, 9), y=integer(-9, 9))
PERSON = record(first_name=text(), age_in_years=integer(0, 120), is_subscribed=FLAG)

SCHEMAS = {
    "person": PERSON,
    "nested": record(owner=record(home=record(address=record(street=text(), number=integer())))),
    "list of records": list_of(POINT, 1),
    "matrix": list_of(list_of(integer(0, 9), 2, 2), 2, 2),
    "tuple": {"type": "array", "prefixItems": [text(), FLAG, POINT], "items": False, "minItems": 3},
    "$defs": record(start={"$ref": "#/$defs/p"}, end={"$ref": "#/$defs/p"})
    | {"$defs": {"p": POINT}},
    "definitions": list_of({"$ref": "#/definitions/c"})
    | {"definitions": {"c": {"enum": ["r", "g"]}}},
    "recursive": record(value=integer(0, 9), next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "enum with shared starts": record(state={"enum": ["pend", "pending", "pending_review"]}),
    "mixed enum": {"enum": [1, 1.5, "1", None, True, [1], {"one": 1}]},
    "const": record(version={"const": {"major": 2, "tags": ["a", "b"]}}),
    "non-ASCII keys": record(**{"größe": integer(), "名前": text(3), "🙂": FLAG}),
    "non-ASCII enum": record(city={"enum": ["Zürich", "東京", "東京都", "Київ", "👩‍🚀"]}),
    "escapes": record(**{'say "hi"\\': {"enum": ["a\nb", "tab\t", "\u0001"]}}),
    "control tokens as text": record(**{"<|im_end|>": {"const": "<|im_start|></think>"}}),
    "date": record(born=formatted("date")),
    "time": record(at=formatted("time") | {"maxLength": 14}),
    "date-time": record(seen=formatted("date-time") | {"maxLength": 25}),
    "uuid": record(id=formatted("uuid")),
    "ipv4": list_of(formatted("ipv4"), 1, 2),
    "ipv6": formatted("ipv6"),
    "email": record(to=formatted("email") | {"maxLength": 12}),
    "pattern": record(code=text(9, pattern="^[A-Z]{3}-[0-9]{2,4}$")),
    "length": text(5, minLength=4),
    "exclusive bounds": {"type": "integer", "exclusiveMinimum": -3, "exclusiveMaximum": 1000},
    "decimal": record(price={"type": "number", "minimum": 0.5, "maximum": 99, "multipleOf": 0.25}),
    "multipleOf": integer(1, 500) | {"multipleOf": 7},
    "optional keys": record(a=FLAG, b=integer(), c=text()) | {"required": ["b"]},
    "nullable": record(note={"type": ["string", "null"], "maxLength": 4}),
    "anyOf": list_of({"anyOf": [POINT, integer(), text()]}, 2),
    "tagged oneOf": {
        "oneOf": [record(kind={"const": "cat"}, lives=integer(1, 9)), record(kind={"const": "dog"})]
    },
    "allOf": {"allOf": [integer(0, 50), integer(40, 99)]},
    "patternProperties": {
        "type": "object",
        "patternProperties": {"^k[0-9]$": FLAG},
        "additionalProperties": False,
        "maxProperties": 2,
    },
    "empty": record(),
}

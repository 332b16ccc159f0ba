"""A strict schema gives no invalid output or is refused by name, and any other is never refused."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.grammar import GrammarError
from kvrelay_gateway.input.structured.checker import GrammarChecker
from kvrelay_gateway.input.structured.sources import Calls, GrammarSource, ToolSchema
from tests.support.grammars import GrammarBench
from tests.support.models import byte_level_tokenizer
from tests.support.schemas import FLAG, POINT, integer, list_of, record, text

OPTIONAL = record(a=FLAG, b=FLAG, kind={"enum": ["on", "one", "off"]}) | {"required": []}
NEEDS_A, NEEDS_B = {"required": ["a"]}, {"required": ["b"]}
MAP = {"type": "object", "additionalProperties": FLAG}
WHEN_ON = {"if": {"properties": {"kind": {"const": "on"}}, "required": ["kind"]}}
# Each with values that must stay possible.
REWRITTEN = {
    "oneOf by type": ({"oneOf": [text(), list_of(FLAG), POINT]}, ["a", [True]]),
    "oneOf by keys": (OPTIONAL | {"oneOf": [NEEDS_A, NEEDS_B]}, [{"a": True}, {"b": True}]),
    "oneOf by range": ({"oneOf": [integer(0, 5), integer(3, 9)]}, [2, 6]),
    "oneOf of closed objects": (
        {"oneOf": [record(a=FLAG) | {"required": []}, record(b=FLAG) | {"required": []}]},
        [{"a": True}, {"b": True}],
    ),
    "oneOf by reference": (
        {"oneOf": [{"$ref": "#/x/cat"}, {"$ref": "#/x/dog"}]}
        | {"x": {name: record(kind={"const": name}) for name in ("cat", "dog")}},
        [{"kind": "cat"}, {"kind": "dog"}],
    ),
    "dependentRequired": (
        OPTIONAL | {"dependentRequired": {"a": ["b"]}},
        [{}, {"b": True}, {"a": True, "b": True}],
    ),
    "if": (
        OPTIONAL | WHEN_ON | {"then": NEEDS_A, "else": NEEDS_B},
        [{"a": True, "kind": "on"}, {"b": True, "kind": "one"}, {"b": True}],
    ),
    "not": (text(2) | {"not": {"enum": ["", "a", "]^"]}}, ["ab", "]", "b"]),
    "propertyNames": (MAP | {"propertyNames": {"pattern": "^[a-c]$"}}, [{"b": True}]),
    "named keys": (MAP | {"propertyNames": {"enum": ["x", "y"]}}, [{"y": True}]),
    "unevaluatedProperties": (
        {"type": "object", "properties": {"a": FLAG}, "unevaluatedProperties": False},
        [{"a": True}],
    ),
    "keywords that constrain nothing": (
        text(format="path", uniqueItems=True, nullable=True) | {"$defs": {"x": {"contains": {}}}},
        ["a"],
    ),
    "anchors": (
        record(a={"$ref": "#p"}) | {"$defs": {"p": FLAG | {"$anchor": "p"}}},
        [{"a": True}],
    ),
}


@pytest.fixture(scope="module")
def bench():
    return GrammarBench(byte_level_tokenizer().backend_tokenizer)


def strict(bench, schema):
    return bench.writer.write(GrammarSource("schema", json.dumps(schema), is_json=True))[0]


def as_tool(schema, *, is_strict=False):
    tool = ToolSchema("f", json.dumps(record(x=schema)), is_strict)
    return GrammarSource("tools", None, calls=Calls("llama3", (tool,), False, True))


def as_call(value):
    return json.dumps({"name": "f", "parameters": {"x": value}})


def assert_only_valid_output(bench, grammar, schema, count):
    for tokens in filter(None, (bench.draw(grammar, seed, limit=200) for seed in range(count))):
        jsonschema.Draft202012Validator(schema).validate(json.loads(bench.tokenizer.decode(tokens)))


@pytest.mark.parametrize("name", REWRITTEN)
def test_keywords_that_llguidance_lacks_are_rewritten(bench, name):
    schema, values = REWRITTEN[name]
    grammar = strict(bench, schema)
    assert_only_valid_output(bench, grammar, schema, 30)
    assert all(bench.accepts(grammar, json.dumps(each)) for each in values)


@pytest.mark.parametrize(
    ("schema", "refusal", "valid", "invalid"),
    [
        (list_of(FLAG) | {"uniqueItems": True}, "uniqueItems at #/properties/x ", [True], [1]),
        (list_of(text(pattern="^(?=a)")), "pattern at #/properties/x/items ", ["a"], ["a" * 7]),
        (record(y={"$ref": "other.json"}), r"\$ref at #/properties/x/properties/y ", {"y": 1}, {}),
        (record(y=integer(5, 1)), "at #/properties/x/properties/y .*minimum", {"y": 5}, {}),
        (record(y={"type": "str"}), "type at #/properties/x/properties/y ", {"y": "a"}, {}),
        (record(y={"properties": 1}), "properties at #/properties/x/properties/y ", {"y": 1}, {}),
    ],
)
def test_a_strict_tool_is_refused_by_name_and_any_other_keeps_the_rest(
    bench, schema, refusal, valid, invalid
):
    with pytest.raises(GrammarError, match=f"^f: .*{refusal}") as error:
        bench.writer.write(as_tool(schema, is_strict=True))
    assert not any(each in str(error.value) for each in ("%json", "start:", "guidance", "rule_"))
    grammar, _ = bench.writer.write(as_tool(schema))
    assert bench.accepts(grammar, as_call(valid)) and not bench.accepts(grammar, as_call(invalid))


async def test_a_tool_that_is_not_strict_passes_even_if_it_is_too_large_or_too_slow(bench):
    checker, pairs = GrammarChecker(bench.info), [{"anyOf": [NEEDS_A, NEEDS_B]}] * 40
    for schema in ({"description": "x" * 2**19}, {"allOf": pairs}):
        grammar, _ = await checker.check(as_tool(schema))
        assert bench.accepts(grammar, as_call({"a": 1, "b": 1}))


def nested(inner):
    some = st.lists(inner, min_size=1, max_size=3)
    keywords = {
        "properties": st.dictionaries(st.sampled_from("ab"), inner),
        "dependentSchemas": st.dictionaries(st.sampled_from("ab"), inner),
        **dict.fromkeys(["not", "if", "then", "else", "items", "additionalProperties"], inner),
        **dict.fromkeys(["oneOf", "anyOf", "allOf"], some),
    }
    one = st.one_of(st.fixed_dictionaries({key: each}) for key, each in keywords.items())
    return st.builds(lambda a, b, c: a | b | c, one, one, st.sampled_from(LEAVES))


VALUES = ["a", "ab", "", 0, 2, 1.5, True, None, [], ["a"], [2], {}, {"a": 2}, {"b": "a"}]
LEAVES = [
    *({"type": each} for each in ("object", "array", "string", "integer", "number", "null")),
    *({"enum": ["a", True]}, {"const": 2}, {"minimum": 1}, {"maxLength": 1}, {"minItems": 1}),
    *(NEEDS_A, NEEDS_B, {}, {"additionalProperties": False}),
]


@settings(max_examples=250)
@given(st.recursive(st.sampled_from(LEAVES), nested, max_leaves=6))
def test_strict_schemas_only_narrow_and_others_only_widen(bench, schema):
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    loose, _ = bench.writer.write(as_tool(schema))
    assert all(bench.accepts(loose, as_call(each)) for each in VALUES if is_valid(each))
    try:
        grammar = strict(bench, schema)
    except GrammarError as error:
        assert "cannot be enforced" in str(error)
    else:
        assert all(is_valid(each) for each in VALUES if bench.accepts(grammar, json.dumps(each)))
        assert_only_valid_output(bench, grammar, schema, 3)

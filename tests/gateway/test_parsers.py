"""Reasoning and tool calls are read alike however the text is cut into pieces."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay_gateway.formats.calls.parser import CallRules, ToolCallParser
from kvrelay_gateway.formats.families import CALL_FORMATS, harmony
from kvrelay_gateway.formats.reasoning import FramingFilter, ReasoningSplitter, Thinking

RULES = {
    name: CallRules(format=each, functions={"f": {}, "g": {}})
    for name, each in CALL_FORMATS.items()
}
TRICKY = r'{"s": "}\"</tool_call>\\", "o": {"é": [{}]}}'


def tagged(inside):
    return f"<tool_call>\n{inside}\n</tool_call>"


def parse(pieces, rules=RULES["hermes"]):
    parser, content, calls = ToolCallParser(rules), "", []
    for piece in pieces:
        for part in parser.push(piece):
            if isinstance(part, str):
                content += part
                continue
            if part.name:
                calls.append([part.name, ""])
            calls[part.number][1] += part.arguments
    return content + parser.flush(), list(map(tuple, calls))


def split(pieces, thinking):
    splitter = ReasoningSplitter(thinking)
    return tuple(map("".join, zip(*map(splitter.push, pieces), splitter.flush(), strict=True)))


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (tagged(f'{{"name": "f", "arguments": {TRICKY}}}'), "", [("f", TRICKY)]),
        (
            "Let me see.\n" + tagged('{"name":"f","arguments":{}}') + "\n",
            "Let me see.",
            [("f", "{}")],
        ),
        (tagged('{"name": "f"}') + "\n" + tagged('{"name": "g"}'), "", [("f", "{}"), ("g", "{}")]),
        (tagged('{"arguments": {"x": 1}, "name": "g"}') + "Done", "Done", [("g", '{"x": 1}')]),
        ('<<tool_call>{"name": "f", "arguments": {"x": 1}}', "<", [("f", '{"x": 1}')]),
        ('<tool_call>{"name": "f", "arguments": {"x": "cu', "", [("f", '{"x": "cu')]),
        (
            ' {"name": "f", "parameters": {"x": 1}}; {"name": "g", "parameters": {}}',
            "",
            [("f", '{"x": 1}'), ("g", "{}")],
        ),
        ('{"type": "function", "name": "f", "parameters": {"x": 1}}', "", [("f", '{"x": 1}')]),
        (tagged(r'{"name": "f", "arguments": "{\"x\": 1}"}'), "", [("f", '{"x": 1}')]),
        (tagged('{"name": "f", "arguments": {"x": 1}') + "Done", "Done", [("f", '{"x": 1}')]),
        (tagged('{"name": "f", "arguments": {"x": [1') + "Done", "Done", [("f", '{"x": [1\n]}')]),
    ],
)
def test_calls(text, content, calls):
    assert parse([text]) == parse(text) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        "a < b, and <tool_cal is no tag \n",
        tagged('{"name": "unknown", "arguments": {}}'),
        tagged("{broken}"),
        tagged("not JSON"),
        '<tool_call>\n{"name": "f',
        '{"name": "Ann", "age": 3}',
        '{"name": "f", "age": 3}',
        'Like {"name": "f", "arguments": {}}',
    ],
)
def test_what_is_no_call_stays_text(text):
    assert parse(text) == (text, [])


def test_an_answer_in_json_is_not_held_back():
    assert ToolCallParser(RULES["hermes"]).push('{"city": "Ro') == ['{"city": "Ro']


@settings(max_examples=400)
@given(st.sampled_from(list(RULES.values())), st.data())
def test_no_format_depends_on_the_cuts_even_for_broken_calls(rules, data):
    format = rules.format
    own = [each.replace("NAME", "f") for each in (format.opener + format.intro, *format.texts)]
    loose = "{", "}", "[", "]", '"', "\\", "x", "1", ":", ",", " ", "\n", "<", '{"name": "g"}'
    call = own[0] + format.heads[0].replace("NAME", "f")
    pieces = data.draw(st.lists(st.sampled_from([*own, *loose, call, call + "{"]), max_size=25))
    text = "".join(pieces)
    assert parse(pieces, rules) == parse([text], rules) == parse(text, rules)


def test_framing_is_dropped_wherever_it_is_cut():
    text, framing = (
        "<|start|>assistant<|channel|>final<|message|>a <|b<|end|><|",
        harmony.REASONING.framing,
    )
    for pieces in (text, [text]):
        filter = FramingFilter(framing)
        assert "".join(map(filter.push, pieces)) + filter.flush() == "a <|b<|"


@settings(max_examples=300)
@given(
    st.lists(st.dictionaries(st.text(max_size=4), st.text('{}"\\<é\n', max_size=6)), max_size=3),
    st.text("ab<{ ", max_size=5).map(lambda text: f"x{text}x"),
)
def test_any_arguments_come_through_whole(arguments, text):
    calls = "\n".join(tagged(json.dumps({"name": "f", "arguments": each})) for each in arguments)
    assert parse(text + calls) == (text, [("f", json.dumps(each)) for each in arguments])


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (
            Thinking.MAY,
            "\n<think>\nSo\n\nthen</thin\n</think>\n\nYes\n",
            ("So\n\nthen</thin", "Yes\n"),
        ),
        (Thinking.BEGUN, "So</think>Yes</think>", ("So", "Yes</think>")),
        (Thinking.BEGUN, "cut </thi", ("cut </thi", "")),
        (Thinking.MAY, " \n<thin", ("", " \n<thin")),
        (Thinking.NO, "\nUse <think> tags", ("", "\nUse <think> tags")),
    ],
)
def test_reasoning(thinking, text, expected):
    assert split([text], thinking) == split(text, thinking) == expected


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", "ink>", "\n", " ", "a"])),
    st.sampled_from(Thinking),
)
def test_reasoning_does_not_depend_on_the_cuts(pieces, thinking):
    text = "".join(pieces)
    assert split(pieces, thinking) == split([text], thinking) == split(text, thinking)

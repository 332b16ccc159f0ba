"""Reasoning and tool calls are read alike however the text is cut into pieces."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay_gateway.formats.reasoning import ReasoningSplitter, Thinking
from kvrelay_gateway.formats.tool_calls import CallRules, ToolCallParser

RULES = CallRules(names=frozenset("fg"))
TRICKY = r'{"s": "}\"</tool_call>\\", "o": {"é": [{}]}}'


def tagged(inside):
    return f"<tool_call>\n{inside}\n</tool_call>"


def parse(pieces, rules=RULES):
    parser, content, calls = ToolCallParser(rules), "", []
    for piece in pieces:
        text, parts = parser.push(piece)
        content += text
        for number, name, arguments in parts:
            if name:
                calls.append([name, ""])
            calls[number][1] += arguments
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
        (tagged('{"arguments": {"x": 1}, "name": "g"}') + "Done", "Done", [("g", '{"x":1}')]),
        ('<<tool_call>{"name": "f", "arguments": {"x": 1}}', "<", [("f", '{"x": 1}')]),
        ('<tool_call>{"name": "f", "arguments": {"x": "cu', "", [("f", '{"x": "cu')]),
        (
            ' {"name": "f", "parameters": {"x": 1}}; {"name": "g", "parameters": {}}',
            "",
            [("f", '{"x": 1}'), ("g", "{}")],
        ),
        ('{"type": "function", "name": "f", "parameters": {"x": 1}}', "", [("f", '{"x":1}')]),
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
    assert ToolCallParser(RULES).push('{"city": "Ro')[0] == '{"city": "Ro'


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

"""Constraints through `kvrelay serve`."""

import json
import re
from enum import Enum
from typing import Annotated

import jsonschema
import pytest
from pydantic import BaseModel, Field

from tests.support.models import prompt
from tests.support.schemas import PERSON, integer, record
from tests.support.server import is_running, streamed_tokens, wait_for

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def as_format(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


def answer(server, **fields):
    choice = server.ok(CHAT, {"messages": HELLO, "seed": 1, "max_tokens": 300} | fields)["choices"][
        0
    ]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"]


class Size(Enum):
    SMALL, LARGE = "small", "große"


class Item(BaseModel):
    size: Size
    count: Annotated[int, Field(ge=1, le=9)]


class Order(BaseModel):
    customer: Annotated[str, Field(max_length=8)]
    items: Annotated[list[Item], Field(min_length=1, max_length=3)]
    is_urgent: bool | None


def test_the_openai_client_parses_a_pydantic_model(server):
    reply = server.openai.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Order, n=3, seed=0
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Order] * 3
    assert reply.stats["model_steps"] * 3 < reply.usage.completion_tokens
    assert 0 < reply.stats["forced_tokens"] <= server.metrics()["kvrelay_forced_tokens_total"]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": r"^ \d{3}/[a-cé]\.$"}, r" [0-9]{3}/[a-cé]\."),
        ({"guided_regex": "a|b"}, "a|b"),
        ({"choices": ['say "no"', "<|im_end|>", "é\n"]}, r'say "no"|<\|im_end\|>|é\n'),
        ({"choices": [f"item {n}" for n in range(5000)]}, r"item \d+"),
        ({"choices": [""]}, ""),
        ({"grammar": 'start: "(" start ")" | NUMBER\nNUMBER: /[0-9]/'}, r"\(*\d\)*"),
        ({"grammar": '\ufeff# sums\r\nroot ::= digit "+" digit\r\ndigit ::= [0-9]\r\n'}, r"\d\+\d"),
        ({"structured_outputs": {"choice": ["x", "y"], "json": None}}, "x|y"),
        ({"structured_outputs": {"json": json.dumps(record(n=integer()))}}, r'\{"n": \d+\}'),
        (
            {"structured_outputs": {"json": record(n=integer()), "whitespace_pattern": "\t"}},
            r'\{[\t"n:\d]+\}',
        ),
    ],
)
def test_each_kind_of_constraint(server, fields, pattern):
    assert re.fullmatch(pattern, answer(server, **fields))


def test_json_object_and_a_bias_for_whitespace_both_end_and_parse(server, llama):
    ids = {text: llama.tokenizer.encode(text)[0] for text in ' \n\t"}'}
    spaces = {ids[each]: 100 for each in " \n\t"}
    loose = {"x-guidance": {"whitespace_flexible": True}}
    jsonschema.validate(
        json.loads(answer(server, **as_format(PERSON | loose), logit_bias=spaces)), PERSON
    )
    assert isinstance(
        json.loads(
            answer(server, response_format={"type": "json_object"}, logit_bias={ids["}"]: 50})
        ),
        dict,
    )


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
        ("not", {"not": {"pattern": "a"}}),
        (
            "oneOf",
            {
                "oneOf": [{"multipleOf": 2}, {"multipleOf": 3}],
                "x-guidance": {"coerce_one_of": True},
            },
        ),
        ("pattern at #/properties/to", record(to={"type": "string", "pattern": "^(?!x)"})),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named(server, keyword, schema):
    status, reply = server.call(CHAT, {"messages": HELLO, "stream": True} | as_format(schema))
    assert (status, reply["error"]["param"]) == (400, "response_format")
    assert keyword in reply["error"]["message"]


def test_grammars_that_would_crash_or_stall_the_library_harm_no_stream(server, llama):
    def chain(length):
        links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
        return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": integer()}}

    nested = {"const": 0}
    for depth in range(1, 31):
        nested = {"oneOf": [{"const": depth}, nested]}
    rules = "\n".join(f"R{n}: R{n + 1}" for n in range(20_000))
    hard = [
        *map(as_format, (nested, chain(50), chain(1000), chain(2000))),
        {"grammar": f'start: R0\n{rules}\nR20000: "a"'},
        {"grammar": "root ::= " + "(" * 50_000},
        {"regex": "((a{999}){999}){999}b"},
    ]
    stream = server.stream(prompt(5), 600)
    first = next(stream)
    statuses = [server.call(CHAT, {"messages": HELLO, "max_tokens": 3} | each)[0] for each in hard]
    assert set(statuses) == {200, 400}
    assert statuses[1] == 200
    assert streamed_tokens([first, *stream]) == llama.greedy(prompt(5), 600)
    assert answer(server, choices=["still here"]) == "still here"


def test_the_checkers_helper_is_replaced_if_it_dies(server):
    (helper,) = server.children()["gateway"].children()
    helper.kill()
    wait_for(lambda: not is_running(helper), "it to die")
    assert answer(server, choices=["back again"]) == "back again"


@pytest.mark.parametrize("logprobs", [None, 1])
def test_a_stop_string_inside_a_forced_run_ends_everything_at_one_token(server, llama, logprobs):
    body = {
        "prompt": "Hi",
        "max_tokens": 99,
        "seed": 3,
        "return_token_ids": True,
        "logprobs": logprobs,
    }
    body |= as_format(PERSON)
    whole = server.ok(TEXT, body)["choices"][0]
    reply = server.ok(TEXT, body | {"stop": "_in_"})
    cut, count = reply["choices"][0], reply["usage"]["completion_tokens"]
    assert (cut["text"], cut["finish_reason"]) == (whole["text"].partition("_in_")[0], "stop")
    assert cut["token_ids"] == whole["token_ids"][:count]
    assert ["_in_" in llama.tokenizer.decode(cut["token_ids"][:n]) for n in (-1, None)] == [
        False,
        True,
    ]
    assert 0 < reply["stats"]["forced_tokens"] < count
    assert not logprobs or len(cut["logprobs"]["tokens"]) == count
    assert streamed_tokens(server.events(TEXT, body | {"stop": "_in_"})) == cut["token_ids"]

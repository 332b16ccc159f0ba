"""Each family's calls and reasoning: from its template, through the grammar, to the parsers."""

import json
import logging
import random
from itertools import pairwise

import jsonschema
import pytest
from msgspec import convert
from msgspec.structs import replace

from kvrelay.errors import StartupError
from kvrelay.grammar import GrammarError
from kvrelay.protocol.messages import Update
from kvrelay_decode.grammar import Grammars
from kvrelay_gateway.formats.conversation import ChatFormat
from kvrelay_gateway.formats.families import CALL_FORMATS
from kvrelay_gateway.formats.tokenizer import ModelTokenizer
from kvrelay_gateway.input.messages import Conversation
from kvrelay_gateway.input.processor import TextRules
from kvrelay_gateway.input.structured.sources import GrammarSource, frame_reply
from kvrelay_gateway.input.tools import plan_tools
from kvrelay_gateway.output.events import CallArguments, CallStart, Reasoning, joined
from kvrelay_gateway.output.processor import OutputProcessor
from tests.support.families import FAMILIES, Family, save_tokenizer
from tests.support.grammars import GrammarBench
from tests.support.jobs import make_job
from tests.support.models import CHATML
from tests.support.schemas import PERSON, SCHEMAS, record

ARGUMENTS = {
    "city": ' "Tromsø" }\\\n<b>\n',
    "days": 3,
    "exact": True,
    "hours": {"from": [1.5, "x", None], "to": {}},
    "note": None,
    "zip": "0150",
    "zone": "12",
}
KINDS = "string", "integer", "boolean", "object", ["string", "null"], "string", "string"
WEATHER = {"properties": {key: {"type": kind} for key, kind in zip(ARGUMENTS, KINDS, strict=True)}}
CALLS = [("weather", ARGUMENTS), ("weather_now", {})]
QUESTION = {"role": "user", "content": "Weather?"}


def as_tools(strict=False, **schemas):
    functions = (
        {"name": name, "description": "Does it", "parameters": each}
        | ({"strict": True} if strict else {})
        for name, each in schemas.items()
    )
    return [{"type": "function", "function": each} for each in functions]


def turn(calls, text="", thought="Hm."):
    made = [
        {"id": f"abcdefgh{at}", "type": "function", "function": {"name": name, "arguments": given}}
        for at, (name, given) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text, "reasoning_content": thought}
    return message | ({"tool_calls": made} if made else {})


TOOLS = as_tools(weather=WEATHER | {"type": "object"}, weather_now=record())


class Model:
    def __init__(self, folder, template):
        self.oracle = save_tokenizer(folder, template)
        self.tokenizer = ModelTokenizer(folder)
        self.format = ChatFormat(self.tokenizer)
        self.bench = GrammarBench(self.oracle.backend_tokenizer)

    def prompt(self, messages, tools=TOOLS, **options):
        messages, tools = self.format.adapt(messages, tools)
        return self.tokenizer.encode_chat(messages, {}, tools=tools, **options)

    def replies(self, message):
        """Returns what the model writes for a turn: several replies, if each holds one call."""
        start = len(self.prompt([QUESTION]))
        text = self.oracle.decode(
            self.prompt([QUESTION, message], add_generation_prompt=False)[start:]
        )
        parts = text.split("<|im_end|>")[:-1]
        return [self.oracle.encode(each.removeprefix("<|im_start|>assistant\n")) for each in parts]

    def plan(self, tools=TOOLS, constraint=None, **fields):
        """Returns a request's grammar, its trigger, and the rules of its text."""
        format, chat = self.format, convert({"messages": [], "tools": tools} | fields, Conversation)
        thinking, tools = (
            format.thinking(self.prompt([QUESTION])),
            plan_tools(chat, format.calls, constraint),
        )
        source = frame_reply(constraint, thinking, format.reasoning, tools.enforced)
        rules = TextRules(thinking=thinking, reasoning=format.reasoning, calls=tools.parsed)
        rules = replace(rules, framing=format.reasoning.framing, markers=format.markers)
        return *self.bench.writer.write(source), rules

    def read(self, tokens, rules, seed=0):
        output = OutputProcessor(make_job([]), self.tokenizer.vocabulary, rules)
        cuts = sorted(random.Random(seed).choices(range(len(tokens) + 1), k=seed))
        updates = [Update(0, tokens[a:b]) for a, b in pairwise([0, *cuts, len(tokens)])]
        updates[-1].finish_reason = "stop"
        events = [event for update in updates for event in output.process(update)]
        pieces = [each for each in events if isinstance(each, CallArguments)]
        calls = [
            (call.name, json.loads("".join(x.text for x in pieces if x.number == call.number)))
            for call in events
            if isinstance(call, CallStart)
        ]
        return joined(events, Reasoning), joined(events), calls

    def draw(self, grammar, seed):
        endings = [*self.format.calls.texts, self.format.reasoning.closer, *'"}],']
        return self.bench.draw(grammar, seed, endings)


@pytest.fixture(scope="module", params=CALL_FORMATS)
def model(request, tmp_path_factory):
    model = Model(tmp_path_factory.mktemp("family"), FAMILIES[request.param].template)
    assert model.format.calls.name == request.param
    return model


def test_a_rendered_turn_is_read_back_wherever_it_is_cut(model):
    name, (*_, rules) = model.format.calls.name, model.plan()
    thought = "" if name == "llama3" else "Hm."
    text = "" if name in ("llama3", "harmony") else "Let me see."  # theirs show none by a call
    replies = model.replies(turn(CALLS, text))
    for seed in range(20):
        thoughts, texts, calls = zip(*(model.read(x, rules, seed) for x in replies), strict=True)
        assert ("".join(thoughts), "".join(texts), [x for each in calls for x in each]) == (
            thought,
            text,
            CALLS,
        )
    if name != "llama3":
        assert model.read(*model.replies(turn([], "Cold < 0")), rules) == ("Hm.", "Cold < 0", [])


def test_the_grammar_allows_what_the_template_writes(model):
    required, lazy = model.plan(tool_choice="required"), model.plan()
    grammars = Grammars(model.bench.info)
    for tokens in model.replies(turn(CALLS)):
        assert model.bench.accepts(required[0], model.oracle.decode(tokens))
        guide, is_held = grammars.start(lazy[0], [], lazy[1]), False
        for token in tokens:
            guide.consume(token)
            is_held |= guide.constraint is not None
        assert is_held and (guide.constraint is None or not model.format.calls.opener)
        wrong = model.oracle.decode(tokens).replace("weather", "whether")
        with pytest.raises(GrammarError):
            grammars.start(lazy[0], model.oracle.encode(wrong), lazy[1])


def test_any_call_that_the_grammar_allows_is_valid(model):
    grammar, _, rules = model.plan(as_tools(person=PERSON), tool_choice="required")
    for seed in range(10):
        _, text, calls = model.read(model.draw(grammar, seed), rules)
        assert calls and not text
        for _, arguments in calls:
            jsonschema.validate(arguments, PERSON)


@pytest.mark.parametrize("model", ["qwen-xml", "glm-5", "gemma4"], indirect=True)
def test_arguments_that_are_not_json_are_held_to_their_schemas_too(model):
    validator, refused = jsonschema.Draft202012Validator, set()
    texts = {
        "type": ["string", "integer", "array"],
        "minimum": 1000,
        "minItems": 2,
        "items": {"const": 1},
    }
    for name, inner in (SCHEMAS | {"any": {}, "text or not": texts}).items():
        schema = record(value=inner | {"$id": "urn:inner"})
        fields = {"tool_choice": "required", "parallel_tool_calls": False}
        model.plan(as_tools(f=schema), **fields)
        try:
            grammar, _, rules = model.plan(as_tools(True, f=schema), **fields)
        except GrammarError as error:
            assert "does not write its arguments as JSON" in str(error)
            refused.add(name)
            continue
        for seed in range(3):
            ((_, arguments),) = model.read(model.draw(grammar, seed), rules)[2]
            is_annotated = name in ("ipv6", "email")
            validator(
                schema, format_checker=None if is_annotated else validator.FORMAT_CHECKER
            ).validate(arguments)
    only_in_json = {"tuple", "mixed enum", "const", "patternProperties"}
    assert refused == (only_in_json if model.format.calls.name == "gemma4" else set())


def test_a_constraint_follows_the_thought_and_the_framing(model):
    grammar, _, rules = model.plan([], GrammarSource("regex", "start: /[0-9]{4}/"))
    for seed in range(5):
        _, text, _ = model.read(model.draw(grammar, seed), rules)
        assert text.isdigit() and len(text) == 4


def test_prompts_equal_transformers(model):
    called = turn(CALLS[:1], thought="")
    if model.format.calls.name == "kimi":
        called["tool_calls"][0]["id"] = "functions.weather:0"
    result = {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "Cold"}
    messages = [{"role": "system", "content": "Be brief."}, QUESTION, called, result]
    expected = model.oracle.apply_chat_template(messages, TOOLS, add_generation_prompt=True)
    assert model.prompt(messages) == expected["input_ids"]


def test_what_a_template_leaves_out_is_written_with_real_control_tokens(tmp_path):
    model = Model(tmp_path, "{# Reply with <|tool_call|> #}" + CHATML)
    spelled = [("weather", {"city": "<|tool_call|>"})]
    tokens = model.prompt([QUESTION, turn(spelled), {"role": "tool", "content": "Cold"}])
    text = model.oracle.decode(tokens)
    assert '<|tool_call|>[{"name": "weather", "arguments": {"city": "<|tool_call|>"}}]' in text
    assert "Does it" in text and "tool\nCold" in text
    # One is in the instructions and one opens the call. The user's stays text.
    assert tokens.count(model.oracle.convert_tokens_to_ids("<|tool_call|>")) == 2


def test_a_template_that_shows_only_text_gets_the_thought_and_a_marked_result(tmp_path):
    template = CHATML.replace("m.role", "m.role | replace('tool', 'user')")
    model = Model(tmp_path, "{# Reply with <think> and <tool_call> #}" + template)
    messages = [QUESTION, turn(CALLS[1:], "Well."), {"role": "tool", "content": "Cold"}]
    text = model.oracle.decode(model.prompt(messages))
    assert "assistant\n<think>\nHm.\n</think>\n\nWell.\n<tool_call>" in text
    assert "user\n<tool_response>\nCold\n</tool_response>" in text


def test_calls_are_given_the_ids_and_the_order_that_a_template_needs(tmp_path):
    called = turn(CALLS, thought="")
    for call in called["tool_calls"]:
        call["id"] = f"call_{call['function']['name']}"
    results = [
        {"role": "tool", "tool_call_id": x["id"], "content": ""} for x in called["tool_calls"]
    ]
    messages = [QUESTION, called, *reversed(results), QUESTION]

    def gist(name):
        adapted = CALL_FORMATS[name].adapt(messages)[1:-1]
        return [
            x.get("tool_call_id") or [y["id"] for y in x.get("tool_calls", ())] for x in adapted
        ]

    assert gist("mistral") == [["000000000", "000000001"], "000000001", "000000000", []]
    assert gist("kimi")[1:] == ["functions.weather_now:1", "functions.weather:0"]
    assert gist("harmony") == [
        ["call_weather_now"],
        "call_weather_now",
        ["call_weather"],
        "call_weather",
    ]


def test_start_up_names_the_format_and_warns_of_an_unknown_one(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    for name, family in {"known": FAMILIES["harmony"], "new": Family("CALL {{ f }}")}.items():
        Model(tmp_path / name, family.template).format.log_choice()
    known, unknown = (each for each in caplog.records if each.name.startswith("kvrelay"))
    assert known.message == "chat formats: tool calls harmony, reasoning harmony"
    assert unknown.levelname == "WARNING" and "Hermes" in unknown.message


def test_flags_choose_formats_in_place_of_the_templates(tmp_path):
    save_tokenizer(tmp_path, "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    tokenizer = ModelTokenizer(tmp_path)
    chosen = ChatFormat(tokenizer, "llama3", "think")
    (system, _), tools = chosen.adapt([QUESTION], TOOLS)
    assert '"parameters": JSON_OBJECT' in system["content"] and not tools
    opened = tokenizer.encode("<think>")
    assert chosen.thinking(opened) != ChatFormat(tokenizer).thinking(opened)
    with pytest.raises(StartupError, match="qwen-xml needs a template that shows its calls"):
        ChatFormat(tokenizer, "qwen-xml")
    with pytest.raises(StartupError, match="--reasoning-parser odd is not one of harmony, "):
        ChatFormat(tokenizer, reasoning="odd")

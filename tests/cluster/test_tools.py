"""Tool calls and reasoning through the `openai` client, on three kinds of template."""

import json

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from kvrelay.markers import MARKERS
from tests.support import templates
from tests.support.cluster import Cluster
from tests.support.schemas import PERSON, POINT

HELLO = [{"role": "user", "content": "Hello"}]
PARAMETERS = {"register": PERSON, "move": POINT}
# As people write them, with nothing said of further properties.
DECLARED = {
    name: {key: each[key] for key in ("properties", "required")}
    for name, each in PARAMETERS.items()
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it", "parameters": schema}}
    for name, schema in DECLARED.items()
]
NAMED = {"type": "function", "function": {"name": "register"}}


class Chat:
    def __init__(self, kind, gateway):
        self.kind, self.gateway = kind, gateway
        self.client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0)

    def __call__(self, messages=HELLO, extra=None, **fields):
        """The whole reply, after checking that the client puts a stream together into the same."""
        fields = {"model": "m", "messages": messages, "seed": 2, "max_tokens": 400} | fields
        extra = {"chat_template_kwargs": {"thinking": "off"}} | (extra or {})
        whole = self.client.chat.completions.create(**fields, extra_body=extra).choices[0]
        state = ChatCompletionStreamState()
        for chunk in self.client.chat.completions.create(**fields, extra_body=extra, stream=True):
            state.handle_chunk(chunk)
        assert gist(state.current_completion_snapshot.choices[0]) == gist(whole)
        return whole

    def saying(self, text, **fields):
        return self(extra={"choices": [text]}, **fields)

    def spell(self, name, arguments):
        if self.kind == "llama":
            return json.dumps({"name": name, "parameters": arguments})
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

    def prompt(self, messages, **fields):
        tokens = self.gateway.ok("/tokenize", {"messages": messages} | fields)["tokens"]
        return self.gateway.ok("/detokenize", {"tokens": tokens})["prompt"]


def calls_of(choice):
    return [
        (each.function.name, each.function.arguments) for each in choice.message.tool_calls or ()
    ]


def gist(choice):
    thought = getattr(choice.message, "reasoning_content", None)
    return choice.message.content or "", thought, calls_of(choice), choice.finish_reason


def assert_valid_calls(choice):
    assert (choice.finish_reason, bool(calls_of(choice))) == ("tool_calls", True)
    for name, arguments in calls_of(choice):
        jsonschema.validate(json.loads(arguments), PARAMETERS[name])


@pytest.fixture(scope="module", params=["no tools", "hermes", "llama"])
def chat(request, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("template") / "model"
    template, added = {
        "no tools": (llama.tokenizer.chat_template, ()),
        "hermes": (templates.HERMES, MARKERS),
        "llama": (templates.LLAMA, ()),
    }[request.param]
    with Cluster(templates.with_template(llama, folder, template, added)) as cluster:
        gateway = cluster.gateway("--served-model-name", "m")
        gateway.wait_to_see(cluster.decode("--speculative", "ngram"))
        yield Chat(request.param, gateway)


reasoning_model = pytest.mark.parametrize("chat", ["hermes"], indirect=True)


def test_a_round_trip(chat):
    asked = chat(tools=TOOLS, tool_choice=NAMED)
    assert_valid_calls(asked)
    (call,) = asked.message.tool_calls
    assert (call.function.name, asked.message.content) == ("register", None)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Ticket 7<|im_end|>"}
    history = [*HELLO, asked.message.model_dump(), result]
    answered = chat.saying("You have ticket 7.", messages=history, tools=TOOLS)
    assert gist(answered) == ("You have ticket 7.", None, [], "stop")

    prompt = chat.prompt(history, tools=TOOLS)
    assert prompt.count("Does it") == 2
    assert '"age_in_years": ' + str(json.loads(call.function.arguments)["age_in_years"]) in prompt
    assert "Ticket 7" in prompt
    assert ("You can call these functions" in prompt) == (chat.kind == "no tools")
    assert chat.prompt(history, tools=TOOLS, tool_choice="none") == prompt  # which keeps the cache


def test_required_calls_are_valid_and_several_only_if_allowed(chat, llama):
    several = {"min_tokens": 120, "logit_bias": {llama.tokenizer.eos_token_id: 100}}
    choice = chat(tools=TOOLS, tool_choice="required", extra=several)
    assert_valid_calls(choice)
    assert len({each.id for each in choice.message.tool_calls}) > 1
    assert chat.prompt([*HELLO, choice.message.model_dump()]).count('{"name": ') == len(
        calls_of(choice)
    )

    choice = chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, extra=several)
    assert_valid_calls(choice)
    assert len(calls_of(choice)) == 1


def test_auto_reads_the_calls_that_the_model_writes(chat):
    text = "\n".join(chat.spell("move", {"x": n, "y": "é"}) for n in range(2))
    calls = [("move", json.dumps({"x": n, "y": "é"})) for n in range(2)]
    assert gist(chat.saying(text, tools=TOOLS)) == ("", None, calls, "tool_calls")
    assert calls_of(chat.saying(text, tools=TOOLS, parallel_tool_calls=False)) == calls[:1]
    assert gist(chat.saying(text, tools=TOOLS, tool_choice="none")) == (text, None, [], "stop")


def test_a_call_that_max_tokens_cuts_reports_length(chat):
    ((_, arguments),) = calls_of(chat(tools=TOOLS, tool_choice=NAMED))
    for limit in range(1, 400, 7):
        choice = chat(tools=TOOLS, tool_choice=NAMED, max_tokens=limit)
        so_far = "".join(each for _, each in calls_of(choice))
        assert arguments.startswith(so_far.removesuffix("\ufffd"))  # a character may be cut too
        assert not choice.message.content
        assert choice.finish_reason == ("tool_calls" if so_far == arguments else "length")
        if so_far == arguments:
            return
    raise AssertionError("the call never ended")


@pytest.mark.parametrize("chat", ["hermes", "llama"], indirect=True)
def test_under_auto_a_strict_tool_is_held_to_its_schema_and_text_stays_free(chat):
    strict = [{"type": "function", "function": TOOLS[1]["function"] | {"strict": True}}]
    (opener,) = chat.gateway.ok(
        "/tokenize", {"prompt": "{" if chat.kind == "llama" else "<tool_call>"}
    )["tokens"]
    assert_valid_calls(chat(tools=strict, parallel_tool_calls=False, logit_bias={opener: 100}))
    text = chat(tools=strict, logit_bias={opener: -100}, max_tokens=20).message
    assert (bool(text.content), text.tool_calls) == (True, None)

    # With a format for the answer, it is one or the other.
    answer = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [[1], [2]]}}}
    (bracket,) = chat.gateway.ok("/tokenize", {"prompt": "["})["tokens"]
    answered = chat(tools=strict, response_format=answer, logit_bias={bracket: 100})
    assert answered.message.content in ("[1]", "[2]")
    assert_valid_calls(
        chat(
            tools=strict,
            response_format=answer,
            parallel_tool_calls=False,
            logit_bias={opener: 100},
        )
    )


@reasoning_model
def test_under_auto_any_call_is_held_to_a_declared_tool_and_text_is_as_without_a_grammar(chat):
    (opener,) = chat.gateway.ok("/tokenize", {"prompt": "<tool_call>"})["tokens"]
    loose = {"properties": {"to": {"type": "string", "pattern": "^(?!x)"}}, "required": ["to"]}
    mail = {"type": "function", "function": {"name": "mail", "parameters": loose}}
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "logit_bias": {opener: 100}}
    assert_valid_calls(chat(**fields))
    assert chat(tools=[mail], tool_choice="required", max_tokens=60).message.tool_calls

    fields |= {"logit_bias": {opener: -100}, "max_tokens": 50}
    assert chat(**fields).message.content == chat(**fields, tool_choice="none").message.content
    mail["function"]["strict"] = True
    with pytest.raises(openai.BadRequestError, match="tools: mail: pattern at #/properties/to "):
        chat(tools=[*TOOLS, mail])


def test_think_text_comes_back_as_reasoning(chat):
    assert gist(chat.saying("<think>\nHm.\n</think>\n\nYes")) == ("Yes", "Hm.", [], "stop")


@reasoning_model
@pytest.mark.parametrize("thinking", ["begun", "may"])
def test_a_constraint_or_a_call_starts_after_the_thought_that_a_budget_ends(chat, thinking):
    (opener,) = chat.gateway.ok("/tokenize", {"prompt": "<think>"})["tokens"]
    extra = {
        "chat_template_kwargs": {"thinking": thinking},
        "logits_processors": [{"name": "thinking_budget", "args": {"budget": 12}}],
        "logit_bias": {opener: 100} if thinking == "may" else {},
        "return_token_ids": True,
    }
    choice = chat(extra=extra | {"regex": "[0-9]{4}"})
    assert (choice.message.content.isdigit(), len(choice.message.content)) == (True, 4)
    assert choice.message.reasoning_content
    assert choice.token_ids.index(opener + 1) in (12, 13)  # a character may have to be finished

    choice = chat(extra=extra, tools=TOOLS, tool_choice=NAMED)
    assert_valid_calls(choice)
    assert choice.message.reasoning_content

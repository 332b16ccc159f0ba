"""The real `openai` and `anthropic` clients, through all three chat APIs."""

import gc
import json
import time
import urllib.request
from typing import NamedTuple

import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from kvrelay.markers import MARKERS
from kvrelay.weights.hub import fetch_model
from tests.support import templates
from tests.support.cluster import Cluster
from tests.support.models import CORPUS, Oracle
from tests.support.server import Server, tokens_of

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells it", "parameters": SCHEMA}
SYSTEM, QUESTION = "Be brief.", "Weather in Oslo?"
HELLO = [{"role": "user", "content": "Hello"}]
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def call_text(arguments, name="weather"):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Turn(NamedTuple):
    thought: str
    text: str
    calls: list
    prompt_tokens: int
    cached_tokens: int


class Agent:
    """It keeps a conversation in one API's form. The model is made to say `script`."""

    def __init__(self, gateway, salt):
        self.openai = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="ann", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=gateway.url, api_key="ann", max_retries=0)
        self.history, self.salt = [{"role": "user", "content": QUESTION}], salt
        self.on_event = lambda event: None

    def settings(self, script):
        return {"model": "m", "extra_body": {"choices": [script], "cache_salt": self.salt}}


class ChatAgent(Agent):
    def take_turn(self, script, *, streams=True):
        fields = self.settings(script) | {
            "messages": [{"role": "system", "content": SYSTEM}, *self.history],
            "tools": [{"type": "function", "function": FUNCTION}],
        }
        if streams:
            state, options = ChatCompletionStreamState(), {"include_usage": True}
            for chunk in self.openai.chat.completions.create(
                **fields, stream=True, stream_options=options
            ):
                state.handle_chunk(chunk)
                self.on_event(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = self.openai.chat.completions.create(**fields)
        message, usage = reply.choices[0].message, reply.usage
        calls = message.tool_calls or []
        self.history.append(message.model_dump())
        self.history += [{"role": "tool", "tool_call_id": x.id, "content": "Cold"} for x in calls]
        return Turn(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(each.function.name, json.loads(each.function.arguments)) for each in calls],
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
        )


class ResponsesAgent(Agent):
    previous = None

    def take_turn(self, script, *, streams=True):
        tools = [{"type": "function", **FUNCTION}, {"type": "web_search"}]
        fields = self.settings(script) | {"input": self.history, "instructions": SYSTEM}
        fields |= {"tools": tools, "previous_response_id": self.previous}
        if streams:
            with self.openai.responses.stream(**fields) as events:
                for event in events:
                    self.on_event(event)
                reply = events.get_final_response()
        else:
            reply = self.openai.responses.create(**fields)
        calls = [each for each in reply.output if each.type == "function_call"]
        self.remember(reply)
        self.history += [
            {"type": "function_call_output", "call_id": x.call_id, "output": "Cold"} for x in calls
        ]
        return Turn(
            "".join(x.content[0].text for x in reply.output if x.type == "reasoning"),
            reply.output_text,
            [(each.name, json.loads(each.arguments)) for each in calls],
            reply.usage.input_tokens,
            reply.usage.input_tokens_details.cached_tokens,
        )

    def remember(self, reply):
        self.history += [each.model_dump(warnings=False) for each in reply.output]


class StoringAgent(ResponsesAgent):
    def remember(self, reply):
        self.history, self.previous = [], reply.id


class MessagesAgent(Agent):
    def take_turn(self, script, *, streams=True):
        tools = [{"name": "weather", "description": "Tells it", "input_schema": SCHEMA}]
        tools.append({"type": "web_search_20250305", "name": "web_search"})
        system = [f"x-anthropic-billing-header: cch={time.time()};", SYSTEM]
        asked = {"messages": self.history, "tools": tools}
        asked["system"] = [{"type": "text", "text": each} for each in system]
        count = self.anthropic.messages.count_tokens(model="m", **asked).input_tokens
        fields = self.settings(script) | asked | {"max_tokens": 500}
        if streams:
            with self.anthropic.messages.stream(**fields) as events:
                for event in events:
                    self.on_event(event)
                reply = events.get_final_message()
        else:
            reply = self.anthropic.messages.create(**fields)
        calls = [each for each in reply.content if each.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == count
        results = [{"type": "tool_result", "tool_use_id": x.id, "content": "Cold"} for x in calls]
        self.history += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]
        return Turn(
            "".join(each.thinking for each in reply.content if each.type == "thinking"),
            "".join(each.text for each in reply.content if each.type == "text"),
            [(each.name, each.input) for each in calls],
            count,
            reply.usage.cache_read_input_tokens,
        )


AGENTS = ChatAgent, ResponsesAgent, StoringAgent, MessagesAgent


@pytest.fixture(scope="module")
def cluster(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("template") / "model"
    model = templates.with_template(llama, folder, templates.REASONING, MARKERS)
    with Cluster(model, SERVED_MODEL_NAME="m", API_KEY="ann,bob", MAX_STEP_TOKENS=512) as cluster:
        cluster.worker = cluster.decode()
        yield cluster


def start_gateway(cluster, *flags):
    gateway = cluster.gateway(*flags)
    gateway.headers = {"Authorization": "Bearer ann"}
    gateway.wait_to_see(cluster.worker)
    return gateway


@pytest.fixture(scope="module")
def gateway(cluster):
    return start_gateway(cluster, "--allowed-origins", '["http://page.example"]')


def prompt_of(gateway, **body):
    return gateway.ok("/detokenize", gateway.ok("/tokenize", body))["prompt"]


def test_one_conversation_has_the_same_prompts_and_replies_in_every_api(gateway):
    calls = [("weather", {"city": city}) for city in ("Oslo", 'Tromsø "}')]
    scripts = [
        "<think>\nHm.\n</think>\n\nLet me see.\n" + "\n".join(call_text(x) for _, x in calls),
        "It is cold.",
    ]
    lengths = set()
    for kind in AGENTS:
        for streams in (True, False):
            agent = kind(gateway, "same")
            first, second = (agent.take_turn(each, streams=streams) for each in scripts)
            assert (first[:3], second[:3]) == (("Hm.", "Let me see.", calls), ("", scripts[1], []))
            # Equal pages have equal tokens, so after the first agent all that can be is cached.
            assert not lengths or second.cached_tokens == (second.prompt_tokens - 1) // 16 * 16
            lengths.add((first.prompt_tokens, second.prompt_tokens))
    assert len(lengths) == 1


@pytest.mark.parametrize("kind", AGENTS)
def test_twenty_turns_compute_only_what_is_new(gateway, kind):
    agent, computed = kind(gateway, kind.__name__), 0
    for number in range(20):
        turn = agent.take_turn(call_text({"city": f"{number}"}))
        assert turn.calls == [("weather", {"city": f"{number}"})]
        assert turn.cached_tokens >= computed // 16 * 16
        computed = turn.prompt_tokens


@pytest.mark.parametrize("kind", [ChatAgent, ResponsesAgent, MessagesAgent])
def test_a_call_survives_its_workers_death(cluster, gateway, kind):
    cluster.worker.kill()
    doomed = cluster.decode("--disable-jump-forward", fault="dawdles")
    gateway.wait_to_see(doomed)
    agent, resumes = kind(gateway, "death"), gateway.metrics()["kvrelay_resumes_total"]

    def kill_in_the_call(event):
        if "Z" in repr(event) and doomed.is_alive:
            doomed.kill()
            cluster.worker = cluster.decode()

    agent.on_event, arguments = kill_in_the_call, {"city": "Z" + "z" * 200}
    assert agent.take_turn(call_text(arguments)).calls == [("weather", arguments)]
    assert gateway.metrics()["kvrelay_resumes_total"] == resumes + 1


def raw_events(gateway, path, body):
    data = json.dumps(body | {"stream": True}).encode()
    with urllib.request.urlopen(
        urllib.request.Request(gateway.url + path, data, gateway.headers)
    ) as reply:
        blocks = [each.split("\n") for each in reply.read().decode().split("\n\n")[:-1]]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [f"event: {each['type']}" for each in events] == [name for name, _ in blocks]
    return events


@pytest.mark.parametrize("limit", [None, 30])
def test_every_event_of_a_response_has_the_clients_type(gateway, limit):
    script = "<think>Hm.</think>Well." + call_text({"city": "Oslo"})
    script += call_text({"input": "ls -l"}, "shell")
    tools = [{"type": "function", **FUNCTION}, {"type": "custom", "name": "shell"}]
    body = {"input": "Hi", "tools": tools, "choices": [script], "max_output_tokens": limit}
    events, event_type = raw_events(gateway, RESPONSES, body), TypeAdapter(ResponseStreamEvent)
    for number, event in enumerate(events):
        assert event_type.validate_python(event).sequence_number == number
    response = Response.model_validate(events[-1]["response"])
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert response.usage.output_tokens_details.reasoning_tokens > 0
    if limit:
        assert (events[-1]["type"], response.incomplete_details.reason) == (
            "response.incomplete",
            "max_output_tokens",
        )
    else:
        assert (response.output[-1].type, response.output[-1].input) == (
            "custom_tool_call",
            "ls -l",
        )
    gateway.ok(RESPONSES, {"input": [*HELLO, *done, *HELLO], "max_output_tokens": 1})


@pytest.mark.parametrize("place", ["memory", "redis"])
def test_stored_responses_are_private_bounded_and_expire(cluster, place):
    flags = "--response-store", place, "--response-store-mb", 1, "--response-store-seconds", 3
    writer = start_gateway(cluster, *flags)
    reader = start_gateway(cluster, *flags) if place == "redis" else writer
    client = openai.OpenAI(base_url=f"{reader.url}/v1", api_key="ann", max_retries=0)

    def create(**fields):
        return writer.ok(RESPONSES, {"input": "Hi", "max_output_tokens": 2} | fields)["id"]

    def status(id, key="ann"):
        body = {
            "input": "Go on",
            "previous_response_id": id,
            "max_output_tokens": 1,
            "store": False,
        }
        return reader.call(RESPONSES, body, {"x-api-key": key})[0]

    first, deleted, unstored = create(), create(), create(store=False)
    assert client.responses.retrieve(first).usage.output_tokens == 2
    client.responses.delete(deleted)
    assert [status(first), status(first, "bob"), status(deleted), status(unstored)] == [
        200,
        404,
        404,
        404,
    ]
    *_, last = (create(text={"verbosity": "x" * 400_000}) for _ in range(3))
    assert [status(first), status(last)] == [404, 200]
    time.sleep(3)
    assert status(last) == 404
    for each in (writer, reader):
        each.kill()


def test_formats_stop_sequences_and_a_prefilled_reply(gateway):
    agent, schema = Agent(gateway, None), {"const": {"city": "Oslo"}}
    off = {"enable_thinking": False}
    format = {"type": "json_schema", "name": "x", "schema": schema}
    reply = agent.openai.responses.create(
        model="m", input="Hi", text={"format": format}, reasoning={"effort": "none"}
    )
    assert json.loads(reply.output_text) == schema["const"]

    def ask(messages=HELLO, **fields):
        return agent.anthropic.messages.create(
            model="m", max_tokens=99, messages=messages, **fields
        )

    reply = ask(output_config={"format": format}, thinking={"type": "disabled"})
    assert json.loads(reply.content[0].text) == schema["const"]
    reply = ask(stop_sequences=["END"], extra_body={"choices": ["<think>END</think>Four.END"]})
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")
    assert (reply.content[0].thinking, reply.content[1].text) == ("END", "Four.")
    begun = [*HELLO, {"role": "assistant", "content": "<think>\nOslo is"}]
    reply = ask(
        begun, extra_body={"choices": ["Cold."]}, thinking={"type": "enabled", "budget_tokens": 3}
    )
    assert [each.type for each in reply.content] == ["thinking", "text"]
    assert prompt_of(gateway, messages=HELLO, **off).endswith("</think>\n\n")


def test_each_api_has_its_own_errors(gateway):
    agent = Agent(gateway, None)
    hosted = {"type": "web_search"}
    with pytest.raises(openai.BadRequestError, match="'web_search' is a hosted tool"):
        agent.openai.responses.create(model="m", input="Hi", tools=[hosted], tool_choice=hosted)
    with pytest.raises(openai.BadRequestError, match=r"input: .* maximum context length"):
        agent.openai.responses.create(model="m", input="Hi " * 3000)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as error:
        agent.anthropic.messages.create(model="m", max_tokens=1, messages=HELLO * 500)
    assert (error.value.body["type"], error.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
    status, body = gateway.call(
        f"{MESSAGES}/count_tokens", {"messages": HELLO}, {"x-api-key": "eve"}
    )
    assert (status, body["type"], body["error"]["type"]) == (401, "error", "authentication_error")


def test_whatever_an_agent_sends_back_is_read(gateway):
    def past(arguments):
        return {
            "id": "c",
            "type": "function",
            "function": {"name": "weather", "arguments": arguments},
        }

    parts = [{"type": "thinking", "thinking": "Pondered"}, {"type": "refusal", "refusal": "Never"}]
    history = [
        *HELLO,
        {
            "role": "assistant",
            "tool_calls": [past('{"city": "Os'), past("[1]")],
            "reasoning": "Mused",
        },
        {"role": "tool", "tool_call_id": "c", "content": None},
        {"role": "assistant", "content": parts},
        *HELLO,
    ]
    text = prompt_of(gateway, messages=history)
    assert all(each in text for each in ("Mused", "Pondered", "Never", "Os", "[1]"))
    ordinary = {"store": True, "verbosity": "low", "reasoning_effort": "none", "max_tokens": -1}
    body = {"messages": history, "choices": ["Fine"], "return_token_ids": True} | ordinary
    reply = gateway.ok(CHAT, body)
    assert reply["choices"][0]["message"]["content"] == "Fine"
    assert len(reply["prompt_token_ids"]) == reply["usage"]["prompt_tokens"]
    *chunks, _ = gateway.events(CHAT, body | {"stream_options": {"include_usage": True}})
    assert {each["usage"] for each in chunks} == {None}


def test_tools_can_be_narrowed_and_a_call_ends_a_thought_that_is_never_closed(gateway):
    tools = [
        {"type": "function", "function": FUNCTION},
        {"type": "custom", "custom": {"name": "shell"}},
    ]

    def message(script, **fields):
        body = {"messages": HELLO, "tools": tools, "choices": [script]} | fields
        return gateway.ok(CHAT, body)["choices"][0]["message"]

    shell = call_text({"input": "ls"}, "shell")
    assert message(f"<think>So\n{shell}")["tool_calls"][0]["custom"] == {
        "name": "shell",
        "input": "ls",
    }
    assert message(f"<think>{shell}</think>No")["reasoning_content"] == shell
    assert "reasoning_content" not in message("<think>So</think>No", include_reasoning=False)
    narrowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[:1]}}
    assert message(shell, tool_choice=narrowed)["content"] == shell


def test_bad_words_and_allowed_tokens_are_honoured(gateway):
    assert set(
        gateway.complete("Hi", 30, temperature=9, allowed_token_ids=[70, 71])["choices"][0][
            "token_ids"
        ]
    ) == {70, 71}
    pair = gateway.ok("/tokenize", {"prompt": "QZ"})["tokens"]
    text = gateway.complete("Hi", 60, temperature=9, allowed_token_ids=pair, bad_words=["QZ"])[
        "choices"
    ][0]["text"]
    assert (len(text), "QZ" in text) == (60, False)


def test_only_an_allowed_origin_may_call_from_a_browser(gateway):
    headers = {"Origin": "http://page.example", "Access-Control-Request-Headers": "authorization"}
    with urllib.request.urlopen(
        urllib.request.Request(gateway.url + CHAT, None, headers, method="OPTIONS")
    ) as reply:
        assert reply.headers["Access-Control-Allow-Origin"] == "http://page.example"
        assert reply.headers["Access-Control-Allow-Headers"] == "authorization"
    elsewhere = urllib.request.Request(
        f"{gateway.url}/health", None, {"Origin": "http://x.example"}
    )
    with urllib.request.urlopen(elsewhere) as reply:
        assert "Access-Control-Allow-Origin" not in reply.headers


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_a_real_model_thinks_and_calls_a_tool_through_every_api(monkeypatch):
    """SmolLM3-3B is a download of 6 GB, and transformers' copy of it takes 12 GB of memory."""
    # Under many other prompts this model leaves its thought empty, or ends its turn inside one.
    monkeypatch.setitem(globals(), "SYSTEM", "Think before you act.")
    oracle = Oracle(str(fetch_model("HuggingFaceTB/SmolLM3-3B", with_weights=True)))
    folder, tokens = oracle.folder, oracle.tokenizer.encode(CORPUS * 3)
    expected = oracle.greedy(tokens, 16)
    del oracle
    gc.collect()
    with Server(folder, "--served-model-name", "m", "--max-model-len", "4096") as server:
        assert tokens_of(server.complete(tokens, 16)) == expected
        for kind in (ChatAgent, ResponsesAgent, MessagesAgent):
            agent = kind(server, "real")
            unscripted = {"temperature": 0, "thinking_token_budget": 300}
            agent.settings = lambda _, body=unscripted: {"model": "m", "extra_body": body}
            if kind is MessagesAgent:
                unscripted["thinking"] = {"type": "enabled", "budget_tokens": 300}
            asked, answered = agent.take_turn(None), agent.take_turn(None)
            print(asked, answered, sep="\n")
            assert asked.thought and asked.calls == [("weather", {"city": "Oslo"})]
            assert "cold" in answered.text.lower() and not answered.calls
            assert answered.cached_tokens >= asked.prompt_tokens - 32

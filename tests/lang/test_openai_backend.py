"""Programs on OpenAI-compatible APIs: our own, and a plain one that the test serves."""

import json
import time
from email.utils import formatdate

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import kvrelay as sgl
from tests.lang.test_programs import GREEDY, LONG, complete
from tests.support import templates
from tests.support.cluster import Cluster


@pytest.fixture
def ours(runtime):
    return sgl.OpenAI("tiny", base_url=f"{runtime.url}/v1", api_key="key")


@sgl.function
def everything(s, in_chat):
    s += sgl.user("Hi") + sgl.assistant_begin() if in_chat else "Hi"
    s += sgl.gen("free", 5) + " so" + sgl.gen("digits", regex=r"\d{3}") + ","
    s += sgl.gen("json", json_schema={"enum": [[1], [2]]})
    s += "" if in_chat else sgl.select("choice", [" the", " lazy dog", "x"])


@pytest.mark.parametrize("in_chat", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_our_openai_routes_give_what_the_native_one_does(runtime, ours, in_chat, stream):
    states = [
        everything.run(in_chat, backend=each, stream=stream, **GREEDY) for each in (runtime, ours)
    ]
    assert states[0].messages() == states[1].messages()
    assert states[0].usage.completion_tokens == states[1].usage.completion_tokens


def extraction(in_chat, labels, stops, max_tokens=40, **options):
    @sgl.function(**options)
    def program(s):
        s += sgl.user(LONG * 4) + sgl.assistant_begin() if in_chat else LONG * 4 + "\n"
        for number, (label, stop) in enumerate(zip(labels, stops, strict=True)):
            s += label + sgl.gen(f"field{number}", max_tokens, stop=stop)

    return program


def fields(state):
    return [state[f"field{number}"] for number in range(3)]


@pytest.fixture(scope="module")
def wordy(llama, tmp_path_factory):
    """Unlike a random model's, its text tokenizes back into the tokens that made it."""
    with Cluster(
        templates.cycling_model(llama, tmp_path_factory.mktemp("wordy"), RECORD)
    ) as cluster:
        gateway = cluster.gateway("--served-model-name", "tiny")
        gateway.wait_to_see(cluster.decode())
        yield {
            "native": sgl.RuntimeEndpoint(gateway.url),
            "openai": sgl.OpenAI("tiny", base_url=f"{gateway.url}/v1"),
        }


RECORD = "A123;B456,C789!"


@pytest.mark.parametrize("api", ["native", "openai"])
@pytest.mark.parametrize("in_chat", [False, True])
@pytest.mark.parametrize(
    ("labels", "stops", "max_tokens", "spec_tokens", "expected", "calls"),
    [
        (["A", ";B", ",C"], ";,!", 9, 30, ["123", "456", "789"], 1),
        (["A", ";C", "!A"], ";!;", 9, 30, ["123", "789", "123"], 2),  # the model wrote otherwise
        (["A", ";B", ",C"], ";,!", 7, 7, ["123", "456", "789"], 3),  # it ran out within a field
        (["A", ";B", ",C"], ";,!", 2, 30, ["12", "45", "78"], 3),  # a field passes its own limit
        (["A", "", ""], [None] * 3, 3, 30, ["123", ";B4", "56,"], 1),
    ],
)
def test_speculation_gives_the_same_fields_for_fewer_calls(
    wordy, api, in_chat, labels, stops, max_tokens, spec_tokens, expected, calls
):
    plain, fast = (
        extraction(in_chat, labels, stops, max_tokens, num_api_spec_tokens=each)(
            backend=wordy[api], temperature=0
        )
        for each in (None, spec_tokens)
    )
    assert fields(plain) == fields(fast) == expected
    assert (fast.usage.calls, fast.usage.saved_calls) == (calls, 3 - calls)
    assert fast.usage.prompt_tokens / plain.usage.prompt_tokens == pytest.approx(
        calls / 3, abs=0.02
    )
    billed_or_saved = fast.usage.prompt_tokens + fast.usage.saved_prompt_tokens
    assert billed_or_saved == pytest.approx(plain.usage.prompt_tokens, rel=0.01)


def test_a_surplus_is_not_used_under_other_settings(wordy):
    @sgl.function(num_api_spec_tokens=30)
    def program(s):
        s += (
            "A"
            + sgl.gen("a", stop=";")
            + ";B"
            + sgl.gen("b", regex="[0-3]")
            + sgl.gen("c", 2, temperature=0.001)
        )

    assert program(backend=wordy["native"], temperature=0).usage.calls == 3


class PlainApi:
    """Has no extensions, and answers with each of `refusals` before it gives in."""

    def __init__(self):
        self.refusals, self.arrivals, self.bodies, self.ends_streams = [], [], [], True

    async def answer(self, request):
        self.arrivals.append(time.time())
        self.bodies.append(body := await request.json())
        if self.refusals:
            status, retry_after = self.refusals.pop(0)
            error = {"error": {"message": "not now"}}
            return web.json_response(error, status=status, headers={"Retry-After": retry_after})
        if not body.get("stream"):
            return web.json_response({"choices": [{"text": "ok", "finish_reason": "stop"}]})
        pieces = [{"delta": {"content": each}} for each in ("name", ": Ann", "\njob:", " cook")]
        events = [json.dumps({"choices": [each]}) for each in (*pieces, {"finish_reason": "stop"})]
        lines = [": ping", *(f"data:{each}" for each in events + ["[DONE]"] * self.ends_streams)]
        return web.Response(text="\r\n\r\n".join(lines) + "\r\n\r\n")


@pytest.fixture
async def api():
    api, app = PlainApi(), web.Application()
    app.add_routes(
        web.post(f"/v1/{route}", api.answer) for route in ("completions", "chat/completions")
    )
    async with TestServer(app) as server:
        api.backend = sgl.OpenAI(
            "m", base_url=str(server.make_url("/v1")), api_key="k", max_retries=2
        )
        yield api


async def test_retries_wait_as_long_as_they_are_asked_to(api):
    date = int(time.time()) + 3
    api.refusals = [(429, "1"), (503, formatdate(date, usegmt=True))]
    assert (await complete.run_async("Hi", backend=api.backend))["x"] == "ok"
    assert api.arrivals[1] - api.arrivals[0] >= 1
    assert api.arrivals[2] >= date - 0.01


@pytest.mark.parametrize("refusals", [[(400, "0")], [(429, "86400")], [(500, "soon")] * 3])
async def test_what_cannot_be_retried_fails_with_the_apis_message(api, refusals):
    api.refusals = [*refusals]
    error = (await complete.run_async("Hi", backend=api.backend)).error()
    assert (error.status, "not now" in str(error), len(api.arrivals)) == (
        refusals[0][0],
        True,
        len(refusals),
    )


@pytest.mark.parametrize(
    ("expression", "named"),
    [
        (sgl.gen("x", regex="a"), "regex"),
        (sgl.gen("x", top_k=5), "top_k"),
        (sgl.select("x", ["a", "b"]), "select"),
        (sgl.user("Hi") + sgl.assistant(sgl.select("x", ["a", "b"])), "select"),
        (sgl.user("Hi") + sgl.assistant("Sure," + sgl.gen("x")), "whole assistant message"),
    ],
)
async def test_a_primitive_that_the_api_cannot_do_is_named(api, expression, named):
    state = await sgl.function(lambda s: s.__iadd__("Hi" + expression)).run_async(
        backend=api.backend
    )
    with pytest.raises(sgl.UnsupportedError, match=named):
        state["x"]


async def test_speculation_fills_a_form_on_a_chat_api_that_cannot_continue_a_message(api):
    @sgl.function(num_api_spec_tokens=64)
    def program(s, label):
        s += sgl.user("Fill in the form")
        s += sgl.assistant("name:" + sgl.gen("name", stop="\n") + label + sgl.gen("job", stop="\n"))

    state = await program.run_async("\njob:", backend=api.backend)
    assert (state["name"], state["job"], len(api.bodies)) == (" Ann", " cook", 1)
    assert api.bodies[0]["messages"] == [{"role": "user", "content": "Fill in the form"}]
    assert isinstance(
        (await program.run_async("\nage:", backend=api.backend)).error(), sgl.UnsupportedError
    )

    api.ends_streams = False
    assert "ended before" in str((await program.run_async("\njob:", backend=api.backend)).error())

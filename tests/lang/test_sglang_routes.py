"""SGLang's own client, unmodified, and the routes that it calls."""

import json
import os
import re
from unittest.mock import patch

import jsonschema
import pytest

import kvrelay
from tests.lang.test_programs import GREEDY, LONG, continuation, rendered
from tests.support.models import prompt
from tests.support.schemas import PERSON
from tests.support.tools import package


@pytest.fixture(scope="module")
def sgl(runtime):
    with patch.dict(os.environ):  # its import redirects other libraries' caches
        sgl = package("sglang")
    sgl.set_default_backend(sgl.RuntimeEndpoint(runtime.url, "key", chat_template_name="chatml"))
    return sgl


def test_its_gen_stream_constraints_forks_and_batches(sgl, runtime, llama):
    def body(language):
        def program(s, question):
            s += language.user(question) + language.assistant(language.gen("answer", max_tokens=20))
            forks = s.fork(2)
            for fork in forks:
                fork += language.user("Code?") + language.assistant(
                    language.gen("code", regex=r"[A-C]\d")
                )
            forks.join()
            s += language.user("Who?")
            s += language.assistant(
                language.gen("person", max_tokens=200, json_schema=json.dumps(PERSON))
            )

        return language.function(program)

    states = body(sgl).run_batch([{"question": each} for each in ("Why?", "How?")], **GREEDY)
    asked = rendered(llama, [{"role": "user", "content": "Why?"}], add_generation_prompt=True)
    assert states[0]["answer"] == continuation(llama, asked, 20)
    for state in states:
        assert [bool(re.fullmatch(r"[A-C]\d", each)) for each in state["code"]] == [True, True]
        jsonschema.validate(json.loads(state["person"]), PERSON)
    streamed = body(sgl).run("Why?", stream=True, **GREEDY)
    assert "".join(streamed.text_iter()) == states[0].text()
    assert body(kvrelay).run("Why?", backend=runtime, **GREEDY).text() == states[0].text()


@pytest.mark.parametrize(
    "method",
    ["token_length_normalized", "greedy_token_selection", "unconditional_likelihood_normalized"],
)
def test_its_select_sees_transformers_logprobs(sgl, llama, method):
    choices = [" the baton", " pages", " every reply"]

    @sgl.function
    def program(s):
        s += LONG + "hands" + sgl.select("x", choices, choices_method=getattr(sgl, method))

    state, start = program.run(), len(llama.tokenizer.encode(LONG + "hands")) - 2
    assert (state.error(), state["x"] in choices) == (None, True)
    for choice, scored in zip(
        choices, state.get_meta_info("x")["input_token_logprobs"], strict=True
    ):
        tokens = llama.tokenizer.encode(LONG + "hands" + choice)
        logprobs = llama.logprobs(tokens)
        expected = [
            [pytest.approx(logprobs[at - 1, tokens[at]].item(), abs=1e-4), tokens[at]]
            for at in range(start, len(tokens))
        ]
        assert [each[:2] for each in scored] == expected


def test_flush_and_info(sgl, client):
    body = {"input_ids": prompt(100), "sampling_params": {"max_new_tokens": 0}, "lora_path": None}

    def cached():
        return client.ok("/generate", body)["meta_info"]["cached_tokens"]

    cached()
    assert cached() == 96
    sgl.flush_cache()
    assert cached() == 0
    info = sgl.get_server_info()
    assert (info["model_path"], info["page_size"], "key" in info.values()) == ("tiny", 16, False)
    assert "api_key" not in info
    assert client.ok("/model_info") == client.ok("/get_model_info")


def test_a_batch_streams_cumulative_text_that_ends_as_the_whole_reply(client, llama):
    sampling = {
        "max_new_tokens": 12,
        "n": 2,
        "sampling_seed": 1,
        "stop_regex": [],
        "ignore_eos": True,
    }
    body = {"text": ["Hi", "A relay"], "sampling_params": sampling, "logprob_start_len": -1}
    body |= {"return_logprob": True, "top_logprobs_num": 2, "return_input_ids": True}
    whole, last = client.ok("/generate", body), {}
    for event in client.events("/generate", body):
        assert event["text"].startswith(last.get(event["index"], event)["text"])
        last[event["index"]] = event
    assert [last[index]["text"] for index in range(4)] == [each["text"] for each in whole]
    meta = whole[2]["meta_info"]
    assert whole[2]["input_ids"] == llama.tokenizer.encode("A relay")
    assert [id for _, id, _ in meta["output_token_logprobs"]] == whole[2]["output_ids"]
    assert (meta["input_token_logprobs"], meta["finish_reason"]) == ([], {"type": "length"})
    assert [len(each) for each in meta["output_top_logprobs"]] == [2] * 12


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "text"),
        ({"text": "a", "input_ids": [5]}, "text"),
        ({"text": ""}, "text"),
        ({"input_ids": [[5], [400]]}, "input_ids"),
        ({"text": "a", "sampling_params": {"max_new_tokens": -2}}, "max_new_tokens"),
        ({"text": "a", "sampling_params": {"regex": "("}}, "regex"),
        ({"text": "a", "sampling_params": {"stop_regex": "a"}}, "stop_regex"),
        ({"text": "a", "image_data": "AAAA"}, "image_data"),
        ({"text": "a", "continuations": ["b"]}, "continuations"),
        ({"text": ["a"] * 100, "sampling_params": {"n": 100}}, "text"),
    ],
)
def test_a_bad_field_is_named(client, body, field):
    status, reply = client.call("/generate", body)
    assert (status, reply["error"]["param"]) == (400, field)

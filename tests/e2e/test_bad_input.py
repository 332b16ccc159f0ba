import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from kvrelay_gateway.limits import MAX_BODY_BYTES
from tests.support.models import VOCAB_SIZE, prompt
from tests.support.server import streamed_tokens, tokens_of

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {TEXT: {"prompt": "Hi"}, CHAT: {"messages": [{"role": "user", "content": "Hi"}]}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}

BAD_FIELDS = [
    *(
        (TEXT, field, value)
        for id in (-1, VOCAB_SIZE, 2**63, 10**30)
        for field, value in [
            ("prompt", [5, id]),
            ("prompt", [[5], [id]]),
            ("logit_bias", {str(id): 1}),
            ("stop_token_ids", [id]),
        ]
    ),
    *((TEXT, "prompt", value) for value in ("", [], [[]], [5, "a"], [1.5], [True], None, 7)),
    *((TEXT, "prompt", value) for value in (["a", 5], [5, [5]], [5, -1, "a"], [-1, "a"])),
    (TEXT, "prompt", [5] * 2049),
    (TEXT, "prompt", ["a"] * 2049),
    (TEXT, "n", 10**6),
    (TEXT, "n", 0),
    (TEXT, "logprobs", 10**6),
    (TEXT, "temperature", -1),
    (TEXT, "temperature", "hot"),
    (TEXT, "temperature", 1e300),
    (TEXT, "max_tokens", 1.5),
    (TEXT, "top_p", 1.5),
    (TEXT, "top_k", -2),
    (TEXT, "max_tokens", -2),
    (TEXT, "repetition_penalty", 0),
    (TEXT, "logit_bias", {"five": 1}),
    (TEXT, "logit_bias", {"5": 101}),
    (TEXT, "stop", ["a"] * 33),
    (TEXT, "stop", "a" * 257),
    (TEXT, "best_of", 2),
    (TEXT, "suffix", "end"),
    (CHAT, "top_logprobs", 10**6),
    (CHAT, "top_logprobs", 3),
    (CHAT, "messages", []),
    (CHAT, "messages", [{"role": "wizard", "content": "Hi"}]),
    (CHAT, "messages", [{"content": "Hi"}]),
    (CHAT, "messages", [{"role": "user"}]),
    (CHAT, "messages", [{"role": "user", "content": [IMAGE]}]),
    (CHAT, "chat_template_kwargs", {"chat_template": "{{ 7 * 7 }}"}),
    (CHAT, "chat_template_kwargs", {"deep": json.loads("[" * 600 + "]" * 600)}),
    (CHAT, "response_format", {"type": "yaml"}),
    (CHAT, "response_format", {"type": "json_schema"}),
    (CHAT, "json_schema", "{"),
    (CHAT, "json_schema", False),
    (CHAT, "json_schema", {"$ref": "file:///no/such/schema.json"}),
    (CHAT, "json_schema", {"x": json.loads("[" * 200 + "]" * 200)}),
    (TEXT, "tools", [{"type": "function", "function": {"name": "f"}}]),
    (CHAT, "tools", [{"type": "function", "function": {"name": 'f"'}}]),
    (CHAT, "tools", [{"type": "function", "function": {"name": "f"}}] * 2),
    (CHAT, "tools", [{"type": "custom"}]),
    (CHAT, "tool_choice", "required"),
    (CHAT, "tool_choice", {"type": "function", "function": {"name": "f"}}),
    (CHAT, "messages", [{"role": "assistant", "tool_calls": [{"id": "no function"}]}]),
    (CHAT, "regex", "(a"),
    (CHAT, "regex", "(?=a)a"),
    (CHAT, "regex", "a" * 600_000),
    (CHAT, "choices", []),
    (CHAT, "grammar", "start: missing"),
    (CHAT, "grammar", "start: loop\nloop: loop"),
    (CHAT, "grammar", "root ::= ("),
    (CHAT, "structured_outputs", {}),
    (CHAT, "structured_outputs", {"regex": "a", "choice": ["a"]}),
    (CHAT, "logits_processors", [{"name": "thinking_budget"}]),
    (CHAT, "logits_processors", [{"name": "no_repeat_ngram", "args": {"size": 0}}]),
    (CHAT, "logits_processors", [{"name": "os:system", "args": {}}]),
    (CHAT, "logits_processors", [{"qualname": "os.system"}]),
    (CHAT, "logits_processors", ["os.system"]),
    (CHAT, "custom_logit_processor", "gASVAAAA"),
]
BROKEN_BODIES = [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}']
OVERGROWN_BODIES = [
    b'{"x": ' + b"[" * 10**5,
    {"prompt": [[]] * 10**6},
    {"prompt": "Hi"} | dict.fromkeys(map(str, range(300)), 1),
]


def test_each_bad_field_is_named_and_a_stream_beside_them_goes_on(server, llama):
    stream = server.stream(prompt(5), 600)
    first = next(stream)
    for path, field, value in BAD_FIELDS:
        status, reply = server.call(path, VALID[path] | {field: value})
        assert (status, reply.get("error", {}).get("param")) == (400, field), (value, reply)
        assert field in reply["error"]["message"]
    for body in BROKEN_BODIES + OVERGROWN_BODIES:
        status, reply = server.call(TEXT, body)
        assert (status, "JSON" in reply["error"]["message"]) == (400, True)
    assert streamed_tokens([first, *stream]) == llama.greedy(prompt(5), 600)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_fits_the_context_but_not_the_pool(server, stream):
    status, reply = server.call(TEXT, {"prompt": prompt(1800), "stream": stream})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert "1800 tokens" in reply["error"]["message"]
    assert "KV pool" in reply["error"]["message"]
    server.wait_until_idle()


def test_a_request_that_multiplies_out_too_far_is_refused(server):
    batch = {"prompt": [[5] * 1500] * 40, "n": 8}
    status, reply = server.call(TEXT, batch | {"echo": True, "logprobs": 5})
    assert (status, reply["error"]["param"]) == (400, "echo")


def test_the_openai_client_gets_its_own_errors(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert server.openai.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="'other' is not served"):
        server.openai.completions.create(model="other", prompt="Hi")
    with pytest.raises(openai.BadRequestError, match="min_tokens"):
        server.openai.completions.create(
            model="tiny", prompt="Hi", max_tokens=2, extra_body={"min_tokens": 3}
        )
    assert server.call("/v1/nothing")[0] == 404
    assert server.call(TEXT)[0] == 405


def test_an_unknown_field_is_ignored_and_logged_once_as_text(server):
    for _ in range(2):
        assert tokens_of(server.complete("Hi", 1, **{"odd\nfield": 1}))
    assert server.log.count(r"'odd\nfield'") == 1


def test_health_answers_while_a_megabyte_is_tokenized(server):
    """Counts answers, not seconds: on a blocked event loop there would be next to none."""
    with ThreadPoolExecutor(1) as pool:
        body = {"prompt": "the lazy dog 1 " * 69_000}
        large = pool.submit(lambda: sum(server.ok("/tokenize", body)["count"] for _ in range(3)))
        answered = 0
        while not large.done():
            answered += server.ok("/health") == {"status": "ok"} and bool(server.complete("Hi", 1))
    assert large.result() > 800_000
    assert answered > 20

    for path in (TEXT, "/tokenize"):
        status, reply = server.call(path, {"prompt": "word " * 10**6})
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_a_body_past_the_cap_is_refused(server):
    body = json.dumps({"prompt": "a" * MAX_BODY_BYTES}).encode()
    assert server.call(TEXT, body)[0] == 413
    assert server.call(TEXT, gzip.compress(body), {"Content-Encoding": "gzip"})[0] == 413
    # A declared length is refused before any of the body is sent.
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
        client.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 413")

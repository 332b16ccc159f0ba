"""A choice's events, and how a stream carries them."""

import asyncio
import json
from contextlib import asynccontextmanager
from itertools import groupby, pairwise

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.protocol.messages import PromptReport, Update
from kvrelay_gateway.apis.base import Encoder, sse_event
from kvrelay_gateway.apis.sending import send_stream
from kvrelay_gateway.apis.sse import SSE_WRITER, SseWriter
from kvrelay_gateway.budget import Budget
from kvrelay_gateway.errors import internal_error
from kvrelay_gateway.formats.calls.parser import CallRules
from kvrelay_gateway.formats.families import hermes
from kvrelay_gateway.formats.reasoning import Thinking
from kvrelay_gateway.formats.vocabulary import Vocabulary
from kvrelay_gateway.input.processor import TextRules
from kvrelay_gateway.output.events import (
    CallArguments,
    CallStart,
    Finish,
    Reasoning,
    Start,
    Text,
    Token,
    joined,
)
from kvrelay_gateway.output.processor import OutputProcessor
from tests.support.jobs import make_job
from tests.support.models import byte_level_tokenizer

TOKENIZER = byte_level_tokenizer().backend_tokenizer
CALL = '<tool_call>\n{"name": "f", "arguments": {"x": %d}}\n</tool_call>'
TOKENS = TOKENIZER.encode(f"<think>Hm.</think>First.{CALL % 1}Then.{CALL % 2}").ids


@given(cuts=st.sets(st.integers(1, len(TOKENS) - 1)))
def test_events_keep_the_order_of_thoughts_text_and_calls_however_tokens_are_batched(cuts):
    rules = TextRules(
        thinking=Thinking.MAY, calls=CallRules(format=hermes.CALLS, functions={"f": {}})
    )
    output = OutputProcessor(make_job([]), Vocabulary(TOKENIZER), rules)
    edges = [0, *sorted(cuts), len(TOKENS)]
    updates = [Update(0, TOKENS[start:end]) for start, end in pairwise(edges)]
    updates[0].prompt, updates[-1].finish_reason = PromptReport(0, 0, None), "stop"
    events = [event for update in updates for event in output.process(update)]

    assert [each.id for each in events if isinstance(each, Token)] == TOKENS
    runs = groupby((each for each in events if not isinstance(each, Token)), key=type)
    assert [(kind, "".join(getattr(each, "text", "") for each in run)) for kind, run in runs] == [
        (Start, ""),
        (Reasoning, "Hm."),
        (Text, "First."),
        (CallStart, ""),
        (CallArguments, '{"x": 1}'),
        (Text, "Then."),
        (CallStart, ""),
        (CallArguments, '{"x": 2}'),
        (Finish, ""),
    ]
    assert events[-1].reason == "tool_calls"


@asynccontextmanager
async def streamed(reply, padding=0):
    class PaddingEncoder(Encoder):
        choice = body = None

        def chunk(self, reply, index, events):
            return sse_event([joined(events), "x" * padding])

    async def handle(request):
        hold = Budget(2**30, "it is full").hold("")
        return await send_stream(request, reply, PaddingEncoder(), hold)

    app = web.Application()
    app[SSE_WRITER] = SseWriter()
    app.router.add_get("/", handle)
    async with LocalServer(app) as server, aiohttp.ClientSession() as session:
        yield await session.get(server.make_url("/"))


async def test_a_client_that_does_not_read_gets_its_events_in_fewer_chunks():
    steps, has_ended = 400, asyncio.Event()

    class LongReply:
        event_bytes, is_finished = 1, True

        async def consume(self, send):
            for step in range(steps):
                send(0, [Text(f"{step} ")] + [Finish("stop")] * (step == steps - 1))
                await asyncio.sleep(0)
            has_ended.set()

    async with streamed(LongReply(), padding=2**17) as response:
        await has_ended.wait()
        *chunks, _, _ = (await response.read()).split(b"\n\n")
    texts = [json.loads(chunk.removeprefix(b"data: "))[0] for chunk in chunks]
    assert "".join(texts).split() == [*map(str, range(steps))]
    assert len(chunks) < steps / 2


async def test_a_fault_in_the_middle_of_a_stream_ends_it_with_an_error_event(caplog):
    class BrokenReply:
        id, event_bytes = "cmpl-1", 1

        async def consume(self, send):
            send(0, [Text("Hello")])
            raise KeyError("not for the client")

    reply = BrokenReply()
    async with streamed(reply) as response:
        text, failure, done, _ = (await response.read()).split(b"\n\n")
    assert (text, done) == (b'data: ["Hello",""]', b"data: [DONE]")
    assert json.loads(failure.removeprefix(b"data: ")) == internal_error().body()
    assert reply.error.status == 500
    assert "cmpl-1: the request failed" in caplog.text
    assert "not for the client" in caplog.text

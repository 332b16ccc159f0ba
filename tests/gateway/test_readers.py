import asyncio
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay_gateway.input.readers import LIGHT_STRING_BYTES, BodyReaders, is_light


async def test_bodies_are_read_side_by_side_and_come_out_in_order_of_arrival():
    readers, done = BodyReaders("test", 2), []
    second_is_read = threading.Event()

    async def request(name, run, work):
        await run(work)
        done.append(name)

    await asyncio.gather(
        request("slow", readers.run, lambda: second_is_read.wait(30) or pytest.fail("one thread")),
        request("quick", readers.run, second_is_read.set),
        request("light", readers.run_here, int),
    )
    assert done == ["slow", "quick", "light"]


async def test_a_body_that_fails_or_whose_client_leaves_holds_up_no_other():
    readers, may_end, ran = BodyReaders("test", 1), threading.Event(), []
    works = may_end.wait, lambda: ran.append("left"), lambda: 1 / 0, lambda: "last"
    _, left, failed, last = tasks = [asyncio.create_task(readers.run(each)) for each in works]
    await asyncio.sleep(0)
    left.cancel()
    await asyncio.sleep(0.01)
    may_end.set()
    await asyncio.wait(tasks)
    assert isinstance(failed.exception(), ZeroDivisionError)
    assert (last.result(), ran) == ("last", [])


async def test_a_tenants_flood_keeps_only_its_places_ahead_of_anothers_body():
    readers, may_begin, ran = BodyReaders("test", 1, places=2), threading.Event(), []

    def read(tenant):
        return readers.run_unordered(lambda: may_begin.wait(30) and ran.append(tenant), tenant)

    tasks = asyncio.gather(*map(read, ["flood"] * 5 + ["other"]))
    await asyncio.sleep(0)
    may_begin.set()
    await tasks
    assert ran.index("other") == 2


async def test_the_loop_turns_between_the_light_bodies_of_a_burst():
    readers, events = BodyReaders("test", 1), []

    def work():
        events.append("body")
        asyncio.get_running_loop().call_soon(events.append, "streams")

    await asyncio.gather(*(readers.run_here(work) for _ in range(5)))
    assert events == ["body", "streams"] * 5


def test_a_long_prompt_of_token_ids_is_light():
    assert is_light(json.dumps({"prompt": [*range(100_000, 104_096)], "stream": True}).encode())
    assert not is_light(json.dumps({"prompt": [1] * 100_000}).encode())


@given(st.text('"\\1, [', max_size=6), st.booleans())
def test_no_text_passes_for_token_ids(start, is_ascii):
    body = {"stop": start, "prompt": start + "1," * LIGHT_STRING_BYTES}
    assert not is_light(json.dumps(body, ensure_ascii=is_ascii).encode())

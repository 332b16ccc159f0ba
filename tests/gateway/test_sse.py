"""Events that bypass aiohttp's writer, as a real client of each HTTP version reads them."""

import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer

from kvrelay_gateway.apis.sse import SseStream, SseWriter, event_stream

LARGE = b"x" * 2**23  # more than the sockets hold


@pytest.mark.parametrize("version", [aiohttp.HttpVersion10, aiohttp.HttpVersion11])
async def test_each_stream_gets_its_own_events_in_order_and_a_slow_one_delays_no_other(version):
    outbox, has_read = SseWriter(), asyncio.Event()

    async def handle(request):
        name = request.match_info["name"].encode()
        async with event_stream(request) as response:
            write = SseStream(outbox, request, response).write
            write(name + b" first\n")
            await has_read.wait()
            write(LARGE if name == b"slow" else b"second ")
            write(b"third ")
            outbox.flush()
        return response

    app = web.Application()
    app.router.add_get("/{name}", handle)
    async with LocalServer(app) as server, aiohttp.ClientSession(version=version) as session:
        slow, quick = [await session.get(server.make_url(name)) for name in ("/slow", "/quick")]
        assert await quick.content.readline() == b"quick first\n"
        has_read.set()
        assert await quick.read() == b"second third "
        assert await slow.read() == b"slow first\n" + LARGE + b"third "

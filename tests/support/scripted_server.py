"""Another maker's OpenAI-compatible server, whose replies a test writes."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

from aiohttp import web


def text(words, **more):
    return {"choices": [{"text": words, "finish_reason": None} | more]}


def delta(content=None, finish_reason=None, **more):
    return {"choices": [{"delta": {"content": content} | more, "finish_reason": finish_reason}]}


def usage(prompt_tokens, completion_tokens, **more):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return {"choices": [], "usage": counts | more}


def obliging(body):
    yield from (text(" x", token_ids=[7]) for _ in range(body["max_tokens"]))
    yield text("", finish_reason="length")
    yield usage(len(body["prompt"]), body["max_tokens"])


class ScriptedServer:
    """`script(body)` returns a whole response, or steps: events, raw bytes and seconds to wait."""

    def __init__(self, script=obliging, **card):
        self.script, self.card = script, {"id": "scripted"} | card
        self.bodies, self.keys = [], []
        self.in_flight = self.most_in_flight = 0

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = web.Application()
        app.add_routes([web.get("/v1/models", self._models), web.post("/v1/{_:.+}", self._reply)])
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self._call(self._runner.setup())
        self._call(web.SockSite(self._runner, listener, backlog=1024).start())
        return self

    def __exit__(self, *_):
        self._call(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, work):
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _models(self, request):
        return web.json_response({"data": [self.card]})

    async def _reply(self, request):
        self.bodies.append(body := await request.json())
        self.keys.append(request.headers.get("Authorization"))
        if isinstance(steps := self.script(body), web.Response):
            return steps
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            for step in steps:
                if isinstance(step, dict):
                    await response.write(f"data: {json.dumps(step)}\n\n".encode())
                else:
                    await (response.write(step) if isinstance(step, bytes) else asyncio.sleep(step))
            await response.write(b"data: [DONE]\n\n")
            return response
        finally:
            self.in_flight -= 1


@contextmanager
def dead_address():
    """A port that is ours, and refuses connections."""
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unheard.getsockname()[1]}"

"""Sends requests in order, a bounded number at a time, and writes a row for each answer."""

import asyncio
import random
from collections.abc import Iterable

import msgspec

from kvrelay_cli.commands.batch.lines import Line
from kvrelay_cli.commands.batch.output import Output, Response
from kvrelay_cli.commands.batch.progress import Progress
from kvrelay_cli.remote import Answer, Remote, RemoteError, RemoteOptions

MAX_BYTES_IN_FLIGHT = 2**26
RETRIES = 3  # of a request that did not reach the model, after which the server counts as gone
FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.25, 30


class Sender:
    def __init__(self, server: RemoteOptions, output: Output, progress: Progress) -> None:
        self._server, self._remote = server, Remote(server)
        self._output, self._progress = output, progress
        self._running: dict[asyncio.Task[None], int] = {}  # with the bytes of each one's body
        self._bytes_in_flight = 0
        self._finished: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()

    async def run(self, lines: Iterable[Line], concurrency: int) -> None:
        """Raises RemoteError for a fault that is no line's own. Lines in flight then get no row."""
        async with self._remote:
            self._model = await self._remote.find_model()
            try:
                for line in lines:
                    while (
                        len(self._running) >= concurrency
                        or self._bytes_in_flight > MAX_BYTES_IN_FLIGHT
                    ):
                        await self._wait_for_one()
                    task = asyncio.create_task(self._send(line))
                    task.add_done_callback(self._finished.put_nowait)
                    self._running[task] = len(line.body)
                    self._bytes_in_flight += len(line.body)
                while self._running:
                    await self._wait_for_one()
            finally:
                for task in self._running:
                    task.cancel()
                await asyncio.gather(*self._running, return_exceptions=True)

    async def _wait_for_one(self) -> None:
        """The deadline is on the whole run, since any one request may be overtaken for long."""
        try:
            async with asyncio.timeout(self._server.timeout_seconds):
                task = await self._finished.get()
        except TimeoutError as error:
            raise RemoteError(
                f"{self._remote.url} finished no request in {self._server.timeout_seconds:g} s; "
                "see its log, lower --concurrency, or raise --timeout-seconds"
            ) from error
        self._bytes_in_flight -= self._running.pop(task)
        task.result()

    async def _send(self, line: Line) -> None:
        answer = await self._post(line.url.removeprefix("/v1"), self._body(line))
        if answer.status == 404 and self._server.model and not self._model.is_listed:
            raise RemoteError(f"the server answered 404: {answer.problem}; check --model and --url")
        response = Response(answer.status, answer.request_id, answer.body)
        self._output.write(line, response, "request_failed", answer.problem)
        self._progress.update(answer.body)

    def _body(self, line: Line) -> bytes:
        fields = msgspec.json.decode(line.body, type=dict[str, msgspec.Raw])
        defaults = {"model": self._model.id}
        # Other servers may refuse this tier, or charge differently for it.
        if self._model.owned_by == "kvrelay" and line.url != "/v1/embeddings":
            defaults["service_tier"] = "flex"
        return msgspec.json.encode(defaults | fields)

    async def _post(self, path: str, body: bytes) -> Answer:
        delay, failures = FIRST_DELAY_SECONDS, 0
        while True:
            try:
                answer = await self._remote.post(path, body)
            except RemoteError:
                if (failures := failures + 1) > RETRIES:
                    raise
            else:
                if answer.status != 429:
                    return answer
                delay = max(delay, answer.retry_after)
            await asyncio.sleep(delay * random.uniform(1, 1.5))
            delay = min(2 * delay, MAX_DELAY_SECONDS)

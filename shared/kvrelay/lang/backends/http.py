"""JSON over HTTP, whole or as server-sent events, with retries."""

import asyncio
import atexit
import random
import time
from collections.abc import AsyncIterator
from concurrent.futures import wait
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any

import aiohttp
import msgspec

from kvrelay.lang.errors import BackendError

RETRIED_STATUSES = {408, 429, 500, 502, 503, 504}
FIRST_DELAY_SECONDS = 0.25
LONGEST_DELAY_SECONDS = 120  # a server that asks for more gets no retry
MAX_CONNECTIONS = 512  # within the usual limit of 1,024 open files
MAX_EVENT_BYTES = 2**25


class Http:
    def __init__(
        self, base_url: str, api_key: str | None, max_retries: int, timeout: float
    ) -> None:
        self._base_url = base_url.rstrip("/")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._max_retries = max_retries
        self._timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=timeout)

    async def call(self, path: str, body: object = None) -> Any:
        """With no body, it is a GET."""
        async with self._request(path, body) as response:
            return msgspec.json.decode(await response.read())

    async def events(self, path: str, body: object) -> AsyncIterator[Any]:
        async with self._request(path, body) as response:
            async for line in response.content:
                field, _, data = line.partition(b":")
                if field != b"data":
                    continue
                if data.strip() == b"[DONE]":
                    return
                if (event := msgspec.json.decode(data)).get("error"):
                    raise BackendError(f"{path}: {_message(data)}")
                yield event
        raise BackendError(f"{path}: the stream ended before its reply did")

    @asynccontextmanager
    async def _request(self, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        """A reply that has begun is never retried, since its reader has seen part of it."""
        try:
            async with await self._first_good_response(path, body) as response:
                yield response
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise BackendError(
                f"{self._base_url}{path}: {type(error).__name__}: {error}"
            ) from error

    async def _first_good_response(self, path: str, body: object) -> aiohttp.ClientResponse:
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        session, url = _session(asyncio.get_running_loop()), self._base_url + path
        attempt = 0
        while True:
            is_last = attempt >= self._max_retries
            delay = min(FIRST_DELAY_SECONDS * 2**attempt, 8) * random.uniform(1, 1.5)
            try:
                response = await session.request(
                    method, url, data=data, headers=self._headers, timeout=self._timeout
                )
            except aiohttp.ClientConnectionError:
                if is_last:
                    raise
            else:
                if response.ok:
                    return response
                problem = f"{path}: {response.status}: {_message(await response.read())}"
                delay = max(delay, _seconds_asked(response.headers.get("Retry-After", "")))
                if (
                    is_last
                    or response.status not in RETRIED_STATUSES
                    or delay > LONGEST_DELAY_SECONDS
                ):
                    raise BackendError(problem, response.status)
            await asyncio.sleep(delay)
            attempt += 1


@cache
def _session(loop: asyncio.AbstractEventLoop) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=MAX_CONNECTIONS)
    session = aiohttp.ClientSession(connector=connector, read_bufsize=MAX_EVENT_BYTES)
    atexit.register(lambda: wait([asyncio.run_coroutine_threadsafe(session.close(), loop)], 1))
    return session


def _seconds_asked(retry_after: str) -> float:
    """The header holds a number of seconds, or a date."""
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0


def _message(body: bytes) -> str:
    with suppress(msgspec.DecodeError, LookupError, TypeError):
        return str(msgspec.json.decode(body)["error"]["message"])
    return body[:500].decode(errors="replace")

"""An OpenAI-compatible server, as `kvrelay chat`, `bench` and `batch` call it.

Nothing is retried here: a benchmark must count every failure, and a person can ask again.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from msgspec import Meta, Struct

from kvrelay.errors import StartupError
from kvrelay.options import GatewayOptions, Seconds, flag
from kvrelay_cli.terminal import one_line

CONNECT_SECONDS = 10
KEEP_ALIVE_SECONDS = 2  # less than servers allow, so that none closes a connection as it is reused
MAX_EVENT_BYTES = 2**23
MAX_ERROR_BYTES = 2**16
# These statuses tell of the key, the connection or the server, and not of what was asked.
NOT_SERVED = 401, 403, 408, 502, 503, 504


class RemoteOptions(Struct, frozen=True, kw_only=True):
    """Server"""

    url: Annotated[str, flag("the server's address, or the base URL of its API")] = (
        f"http://{GatewayOptions().host}:{GatewayOptions().port}"
    )
    # A list, as the server's is, so that one KVRELAY_API_KEY serves both.
    api_key: Annotated[
        tuple[Annotated[str, Meta(pattern=r"^[!-~]+\Z")], ...],
        flag("the bearer token; of several, the first is sent"),
    ] = ()
    model: Annotated[str | None, flag("by default the first that the server lists")] = None
    timeout_seconds: Annotated[
        Seconds, flag("a request fails if the server is silent for this long")
    ] = 600.0


class RemoteError(StartupError):
    """The server could not be reached, or did not answer as asked. Safe to print."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Model(Struct):
    id: str
    max_model_len: int | None = None
    owned_by: str | None = None
    is_listed: bool = True


class Answer(Struct):
    status: int
    body: Any
    problem: str | None
    request_id: str | None
    retry_after: int


class Delta(Struct, frozen=True):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # some servers' name for the same

    @property
    def thought(self) -> str:
        return self.reasoning_content or self.reasoning or ""


class Choice(Struct):
    text: str | None = None
    delta: Delta = Delta()
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: PromptDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class Chunk(Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class _Models(Struct):
    data: Annotated[list[Model], Meta(min_length=1)]


_CHUNKS = msgspec.json.Decoder(Chunk)
_BAD_JSON = msgspec.DecodeError, UnicodeError, RecursionError


class Remote:
    def __init__(self, options: RemoteOptions) -> None:
        self.url = base_url(options.url)
        self._options = options

    async def __aenter__(self) -> Self:
        headers = {"Content-Type": "application/json"}
        if self._options.api_key:
            headers["Authorization"] = f"Bearer {self._options.api_key[0]}"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(
                sock_connect=CONNECT_SECONDS, sock_read=self._options.timeout_seconds
            ),
            headers=headers,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def find_model(self) -> Model:
        """A model that the user has named need not be listed, and the server needs no list."""
        name, listed = self._options.model, []
        async with self._request("/models") as response:
            if response.status == 401 or response.status >= 500:
                raise await self._refusal(response)
            with suppress(*_BAD_JSON):
                listed = msgspec.json.decode(await response.read(), type=_Models).data
        if name:
            return next((each for each in listed if each.id == name), Model(name, is_listed=False))
        if not listed:
            raise RemoteError(
                f"{self.url}/models lists no model (status {response.status}); "
                "check --url, or name one with --model"
            )
        return listed[0]

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncIterator[Chunk]:
        is_whole, unfinished = False, b""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with self._request(path, msgspec.json.encode(body)) as response:
            if not response.ok:
                raise await self._refusal(response)
            # Not line by line, which would cost aiohttp more than all the rest of a token does.
            while received := await response.content.readany():
                *lines, unfinished = (unfinished + received).split(b"\n")
                if len(unfinished) > MAX_EVENT_BYTES:
                    raise RemoteError(f"{self.url} sent an event of over {MAX_EVENT_BYTES} bytes")
                for line in lines:
                    if line and (chunk := _read_line(line)):
                        if chunk.choices and chunk.choices[0].finish_reason:
                            is_whole = True
                        yield chunk
        if not is_whole:
            raise RemoteError(f"{self.url}{path} did not stream a reply to its end")

    async def post(self, path: str, body: bytes) -> Answer:
        """Returns a whole reply, or a refusal of this request. The caller sets the deadline."""
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
        async with self._request(path, body, timeout=timeout) as response:
            if response.status in NOT_SERVED:
                raise await self._refusal(response)
            data = await response.read()
            try:
                reply = msgspec.json.decode(data)
            except _BAD_JSON:
                if response.ok:
                    raise
                reply = data.decode(errors="replace")  # a proxy refuses in HTML
        wait = response.headers.get("Retry-After", "")
        return Answer(
            status=response.status,
            body=reply,
            problem=None if response.ok else _message(data) or "no reason given",
            request_id=response.headers.get("X-Request-Id"),
            retry_after=int(wait) if wait.isdecimal() else 0,
        )

    @asynccontextmanager
    async def _request(
        self, path: str, data: bytes | None = None, **more: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method, url = "POST" if data else "GET", self.url + path
        try:
            async with self._session.request(method, url, data=data, **more) as response:
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise RemoteError(
                f"cannot reach {self.url} ({_cause(error)}); "
                "start a server with `kvrelay serve MODEL`, or set --url"
            ) from error
        except TimeoutError as error:
            raise RemoteError(
                f"{self.url} was silent for {self._options.timeout_seconds:g} s; "
                "see its log, or raise --timeout-seconds"
            ) from error
        except (aiohttp.ClientPayloadError, aiohttp.ClientConnectionError) as error:
            raise RemoteError(f"{self.url} closed the connection early; see its log") from error
        except (aiohttp.ClientError, HttpProcessingError, *_BAD_JSON) as error:
            raise RemoteError(
                f"{self.url} does not speak OpenAI's API ({one_line(str(error), 100)}); check --url"
            ) from error

    async def _refusal(self, response: aiohttp.ClientResponse) -> RemoteError:
        if response.status == 401:
            problem = "refused the key" if self._options.api_key else "needs a key"
            return RemoteError(f"{self.url} {problem}; set --api-key or KVRELAY_API_KEY")
        message = _message(await response.content.read(MAX_ERROR_BYTES))
        reason = message or "no reason given"
        return RemoteError(f"the server answered {response.status}: {reason}", response.status)


def base_url(url: str) -> str:
    """An address with no path gets the usual one."""
    with suppress(ValueError):
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        is_plain = not (parts.username or parts.password or parts.query)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/') or '/v1'}"
    raise StartupError(f"--url must be like {RemoteOptions().url}, with no password or query")


def _read_line(line: bytes) -> Chunk | None:
    if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
        return None
    chunk = _CHUNKS.decode(data)
    if chunk.error:
        raise RemoteError(f"the reply failed: {_message(data)}")
    if chunk.choices and (reason := chunk.choices[0].finish_reason) in ("abort", "error"):
        raise RemoteError(f"the reply failed: its finish reason is {reason}")
    return chunk


def _cause(error: aiohttp.ClientConnectionError) -> str:
    if not isinstance(error, aiohttp.ClientConnectorError):
        return f"no answer in {CONNECT_SECONDS} s"
    if isinstance(error.os_error, ConnectionRefusedError):
        return "connection refused"
    return one_line(str(error.os_error))


def _message(body: bytes) -> str:
    with suppress(*_BAD_JSON, LookupError, TypeError):
        return one_line(str(msgspec.json.decode(body)["error"]["message"]))
    return one_line(body.decode(errors="replace"))

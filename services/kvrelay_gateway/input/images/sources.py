"""An image's file, from base64 or from a host that the operator has allowed."""

import asyncio
import binascii
import re
import time
from collections.abc import Collection

import aiohttp
from yarl import URL

from kvrelay.errors import StartupError

DOWNLOAD_SECONDS = 10  # for all of a request's images together
MAX_URL_CHARS = 8192

_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
_WEB_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class BadImage(Exception):
    """Its message goes on from "the image"."""


class ImageSources:
    def __init__(self, allowed_hosts: Collection[str], max_bytes: int) -> None:
        self._allowed = {_host_and_port(each) for each in allowed_hosts}
        self._max_bytes = max_bytes

    def read(self, source: str, deadline: float) -> bytes:
        """Blocks, until `deadline` at most, so it needs a thread of its own."""
        if _WEB_URL.match(source):
            return asyncio.run(self._download(self._allowed_url(source), deadline))
        header = _DATA_URL.match(source)
        text = source[header.end() if header else 0 :].encode(errors="replace")
        digits = text.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        self._check_size(len(digits) * 3 // 4)
        try:
            return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
        except binascii.Error as error:
            raise BadImage(
                "is not base64, a data URL in base64 or an http(s) URL; "
                "the server's own files are never read"
            ) from error

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise BadImage(f"has more than {self._max_bytes} bytes (--max-image-bytes)")

    def _allowed_url(self, source: str) -> URL:
        """The object that is checked is the one that is fetched, so no two parsers can disagree."""
        if len(source) > MAX_URL_CHARS:
            raise BadImage(f"has a URL of more than {MAX_URL_CHARS} characters")
        try:
            url = URL(source.strip())
        except ValueError as error:
            raise BadImage("has a URL that is not valid") from error
        if not self._allowed & {(url.raw_host, None), (url.raw_host, url.port)}:
            raise BadImage(
                f"is on {url.raw_host!r:.100}, port {url.port}, which --allowed-image-host "
                "does not name; send it as a data URL"
            )
        return url

    async def _download(self, url: URL, deadline: float) -> bytes:
        try:
            async with (
                asyncio.timeout(deadline - time.monotonic()),
                aiohttp.ClientSession() as session,
                session.get(url, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    why = ", and no redirect is followed" if response.status // 100 == 3 else ""
                    raise BadImage(f"was not fetched: its host answered {response.status}{why}")
                self._check_size(response.content_length or 0)
                file = bytearray()
                async for piece in response.content.iter_chunked(2**16):
                    file += piece
                    self._check_size(len(file))
                return bytes(file)
        except TimeoutError as error:
            raise BadImage(f"was not fetched within {DOWNLOAD_SECONDS} s") from error
        except (aiohttp.ClientError, ValueError) as error:
            # Not its message, which may tell of addresses inside the server's network.
            raise BadImage(f"was not fetched: {type(error).__name__}") from error


def _host_and_port(allowed: str) -> tuple[str | None, int | None]:
    try:
        url = URL(f"//{allowed}")
        if url.raw_host and not set("/*@?#") & set(allowed):
            return url.raw_host, url.explicit_port
    except ValueError:
        pass
    raise StartupError(f"--allowed-image-host takes HOST or HOST:PORT, and not {allowed!r}")

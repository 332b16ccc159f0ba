"""Works on request bodies without holding up the streams, or changing the order of arrival."""

import asyncio
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from aiohttp import web

from kvrelay.options import GatewayOptions
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.input.images.memory import ImageMemory
from kvrelay_gateway.limits import MAX_BODY_BYTES

T = TypeVar("T")

BODY_TIMEOUT_SECONDS = 60
LARGE_BODY_BYTES = 256 * 2**10
TEXT_THREADS = min(os.cpu_count() or 1, 8)  # the tokenizer releases the GIL
IMAGE_THREADS = 4
MAX_INLINE_BYTES = 48 * 2**20  # of a body's image files together, unless one may be larger
# A body may carry images if it has one of their fields, or an escaped letter that could spell one.
_IMAGE_FIELD = re.compile(rb'image_(?:url|data)"(?!\s*:\s*null)')
_ESCAPED_LETTER = re.compile(rb"\\u00[5-7]")
# A body within these takes no longer than a thread would keep the GIL from the loop: 5 ms.
LIGHT_BODY_BYTES = 64 * 2**10
LIGHT_STRING_BYTES = 512


def is_light(raw: bytes) -> bool:
    """Says whether a body is short and has next to no text, as a prompt of token ids has."""
    if len(raw) > LIGHT_BODY_BYTES or b"\\" in raw:  # with no escapes, quotes come in pairs
        return False
    return sum(map(len, raw.split(b'"')[1::2])) <= LIGHT_STRING_BYTES


class BodyReaders:
    """Its threads' results are given out in the order in which the work came."""

    def __init__(self, name: str, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix=name)
        self._turn = asyncio.Lock()  # which is fair

    async def run(self, work: Callable[[], T]) -> T:
        result = asyncio.get_running_loop().run_in_executor(self._threads, work)
        try:
            async with self._turn:
                return await result
        finally:
            result.cancel()  # if its client left before its turn

    async def run_here(self, work: Callable[[], T]) -> T:
        """Runs work that takes less time than handing it to a thread would."""
        async with self._turn:
            await asyncio.sleep(0)  # so that the streams get a turn between the bodies of a burst
            return work()


class BodyQueue:
    """Sorts bodies by their cost, so that a slow one never stands in front of an ordinary one."""

    def __init__(self, takes_images: bool, options: GatewayOptions) -> None:
        self.image_memory = ImageMemory()
        self._takes_images, self._max_bytes = takes_images, MAX_BODY_BYTES
        if takes_images:
            largest = options.max_image_bytes
            files = max(largest, min(largest * options.max_images, MAX_INLINE_BYTES))
            self._max_bytes += files * 4 // 3
        self._small = BodyReaders("input", TEXT_THREADS)
        self._large = BodyReaders("large-input", 1)
        # An image takes a while to decode and longer to download, so these keep no order.
        self._with_images = ThreadPoolExecutor(IMAGE_THREADS, thread_name_prefix="image-input")

    async def read(
        self, request: web.Request, process: Callable[[bytes], T], may_render: bool = True
    ) -> T:
        """Runs `process` on the body. `may_render` says that it could run the chat template."""
        raw = await _read_body(request, self._max_bytes)
        work = partial(process, raw)
        if self._takes_images and _may_hold_images(raw):
            with self.image_memory.holding(raw):
                return await asyncio.get_running_loop().run_in_executor(self._with_images, work)
        if not may_render and is_light(raw):
            return await self._small.run_here(work)
        return await (self._large if len(raw) > LARGE_BODY_BYTES else self._small).run(work)


def _may_hold_images(raw: bytes) -> bool:
    return bool(
        len(raw) > MAX_BODY_BYTES or _IMAGE_FIELD.search(raw) or _ESCAPED_LETTER.search(raw)
    )


async def _read_body(request: web.Request, most_bytes: int) -> bytes:
    """aiohttp's `request.read` would keep the body for as long as the request lasts."""
    too_large = f"the body is larger than the limit of {most_bytes} bytes"
    if (request.content_length or 0) > most_bytes:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            while piece := await request.content.readany():
                body += piece
                if len(body) > most_bytes:
                    raise ApiError(413, too_large)
    except TimeoutError as error:
        raise ApiError(408, f"the body took more than {BODY_TIMEOUT_SECONDS} s") from error
    except (web.RequestPayloadError, ConnectionError) as error:
        raise ApiError(400, f"the body could not be read: {error}") from error
    return bytes(body)

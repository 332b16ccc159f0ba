"""Works on request bodies without holding up the streams, or changing the order of arrival."""

import asyncio
import os
import re
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

from aiohttp import web

from kvrelay.options import GatewayOptions
from kvrelay_gateway import limits
from kvrelay_gateway.budget import Budget, Hold
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.limits import MAX_BODY_BYTES

T = TypeVar("T")

LARGE_BODY_BYTES = 256 * 2**10
TEXT_THREADS = min(os.cpu_count() or 1, 8)  # the tokenizer releases the GIL
IMAGE_THREADS = 4
MAX_INLINE_BYTES = 48 * 2**20  # of a body's image files together, unless one may be larger
# A body may carry images if it has one of their fields, or an escaped letter that could spell one.
_IMAGE_FIELD = re.compile(rb'(?:image_url|image_data|previous_response_id)"(?!\s*:\s*null)|"image"')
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
    """A tenant may hand its threads only `places` bodies at once, so another's is soon begun."""

    def __init__(self, name: str, threads: int, places: int | None = None) -> None:
        places = places or threads
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix=name)
        # Locks and semaphores serve their waiters in order.
        self._places = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(places))
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def run(self, work: Callable[[], T], tenant: str = "") -> T:
        """A tenant's results are given out in the order in which its work came."""
        async with self._places[tenant]:
            result = asyncio.get_running_loop().run_in_executor(self._threads, work)
            try:
                async with self._turns[tenant]:
                    return await result
            finally:
                result.cancel()  # if its client left before its turn

    async def run_unordered(self, work: Callable[[], T], tenant: str) -> T:
        async with self._places[tenant]:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def run_here(self, work: Callable[[], T], tenant: str = "") -> T:
        """Runs work that takes less time than handing it to a thread would."""
        async with self._places[tenant]:  # or it would overtake earlier work that waits for a place
            must_wait = self._turns[tenant].locked()
            async with self._turns[tenant]:
                # Either way, the streams get a turn between the bodies of a burst.
                if not must_wait:
                    await asyncio.sleep(0)
                return work()


class BodyQueue:
    """Sorts bodies by their cost, so that a slow one never stands in front of an ordinary one."""

    def __init__(self, takes_images: bool, options: GatewayOptions) -> None:
        self._takes_images, self._max_bytes = takes_images, MAX_BODY_BYTES
        if takes_images:
            largest = options.max_image_bytes
            files = max(largest, min(largest * options.max_images, MAX_INLINE_BYTES))
            self._max_bytes += files * 4 // 3
        self._large_budget, self._small_budget = (
            Budget(total, f"it is reading {total} bytes of bodies", limits.SMALL_BYTES)
            for total in (limits.MAX_LARGE_BODIES * self._max_bytes, limits.MAX_ORDINARY_BODY_BYTES)
        )
        # With a body waiting for each, no thread is idle until the event loop brings it the next.
        self._small = BodyReaders("input", TEXT_THREADS, places=2 * TEXT_THREADS)
        self._large = BodyReaders("large-input", 1)
        self._with_images = BodyReaders("image-input", IMAGE_THREADS)

    async def read(
        self,
        request: web.Request,
        tenant: str,
        process: Callable[[bytes], T],
        may_render: bool = True,
    ) -> T:
        """Runs `process` on the body. `may_render` says that it could run the chat template."""
        is_large = (request.content_length or 0) > LARGE_BODY_BYTES
        with (self._large_budget if is_large else self._small_budget).hold(tenant) as hold:
            raw = await _read_body(request, self._max_bytes, hold)
            work = partial(process, raw)
            if self._takes_images and _may_hold_images(raw):
                # An image takes a while to decode and longer to download, so these keep no order.
                return await self._with_images.run_unordered(work, tenant)
            if not may_render and is_light(raw):
                return await self._small.run_here(work, tenant)
            readers = self._large if len(raw) > LARGE_BODY_BYTES else self._small
            return await readers.run(work, tenant)


def _may_hold_images(raw: bytes) -> bool:
    return bool(
        len(raw) > MAX_BODY_BYTES or _IMAGE_FIELD.search(raw) or _ESCAPED_LETTER.search(raw)
    )


async def _read_body(request: web.Request, most_bytes: int, hold: Hold) -> bytes:
    """aiohttp's `request.read` would keep the body for as long as the request lasts."""
    too_large = f"the body is larger than the limit of {most_bytes} bytes"
    if (request.content_length or 0) > most_bytes:
        raise ApiError(413, too_large)
    hold.resize(request.content_length or 0)
    body, has_arrived = bytearray(), request.content.is_eof()
    try:
        async with nullcontext() if has_arrived else asyncio.timeout(limits.BODY_SECONDS):
            while piece := await request.content.readany():
                body += piece
                if len(body) > most_bytes:
                    raise ApiError(413, too_large)
                hold.resize(max(hold.size, len(body)))
    except TimeoutError as error:
        raise ApiError(408, f"the body took more than {limits.BODY_SECONDS} s") from error
    except (web.RequestPayloadError, ConnectionError) as error:
        raise ApiError(400, f"the body could not be read: {error}") from error
    return bytes(body)

"""Works on request bodies without holding up the streams, or changing the order of arrival."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Of a body that takes no longer than a thread would keep the GIL from the loop, which is 5 ms.
LIGHT_BODY_BYTES = 64 * 2**10
LIGHT_STRING_BYTES = 512


def is_light(raw: bytes) -> bool:
    """Whether it is short and has next to no text, as a prompt of token ids has."""
    if len(raw) > LIGHT_BODY_BYTES or b"\\" in raw:  # with no escapes, quotes come in pairs
        return False
    return sum(map(len, raw.split(b'"')[1::2])) <= LIGHT_STRING_BYTES


class Readers:
    """Threads whose results are given out in the order in which the work came."""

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
        """For work that takes less than handing it to a thread would."""
        async with self._turn:
            await asyncio.sleep(0)  # so that the streams get a turn between the bodies of a burst
            return work()

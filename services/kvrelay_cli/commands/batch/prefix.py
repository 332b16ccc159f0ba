"""The sort key that puts requests whose prompts begin alike next to each other."""

import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

MIN_BLOCK_BYTES = 16
BLOCK_DIVISOR = 128


def prefix_key(body: dict[str, Any]) -> bytes:
    """Returns a checksum for each block of the prompt, so that shared prefixes give shared keys.

    Blocks grow with their offset. So the longest prompt has a key of a few kilobytes, and the
    part of a long shared prefix that the key misses is under one part in `BLOCK_DIVISOR`.
    """
    text, key, start = b"".join(_texts(_prompt_parts(body))), bytearray(), 0
    while start < len(text):
        end = start + max(MIN_BLOCK_BYTES, start // BLOCK_DIVISOR)
        key += zlib.crc32(text[start:end]).to_bytes(4)
        start = end
    return bytes(key)


def _prompt_parts(body: dict[str, Any]) -> list[object]:
    """Chat templates write the system message first, then the tools, and then the other turns."""
    prompt = body.get("messages") or body.get("prompt") or body.get("input")
    system = body.get("instructions")
    match prompt:
        case [{"role": "system" | "developer"} as first, *rest]:
            system, prompt = [system, first], rest
    return [body.get("cache_salt"), system, body.get("tools"), prompt]


def _texts(value: object) -> Iterator[bytes]:
    """The same words give the same bytes, whether they are a string, parts or a message."""
    match value:
        case str():
            yield value.encode()
        case [int(), *_]:
            yield msgspec.json.encode(value)
        case list():
            for each in value:
                yield from _texts(each)
        case dict():
            for name in sorted(value.keys() - {"role", "type"}):
                yield from _texts(value[name])

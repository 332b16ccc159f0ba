"""A page's hash covers its tokens and its parent's hash, so it stands for a whole prefix.

The hash is the page's only identity, so arguments and fields that hold hashes are called `names`.

An image's tokens are all alike, so the page in which its first tile begins also hashes its content.
"""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Container, Iterable, Sequence
from hashlib import sha256
from itertools import takewhile
from operator import eq
from typing import TypeAlias

import msgspec

from kvrelay.protocol.images import Images
from kvrelay.protocol.messages import Fingerprint

Tokens: TypeAlias = "array[int]"


def token_array(tokens: Iterable[int]) -> Tokens:
    """It is built through `struct`, which converts a long list three times as fast as `array`."""
    listed = list(tokens)
    return array("i", struct.pack(f"{len(listed)}i", *listed))


def root_hash(fingerprint: Fingerprint, *scope: str | bytes | None) -> bytes:
    """Returns the parent of a first page. Only requests with equal roots can share pages."""
    return sha256(msgspec.msgpack.encode((fingerprint, scope))).digest()


def page_hashes(
    parent: bytes, tokens: Tokens, page_size: int, images: Images = (), start: int = 0
) -> list[bytes]:
    """Hashes each full page of `tokens`, which follow the page whose hash is `parent`.

    `images` are the whole sequence's, in which `tokens` begin at `start`.
    """
    contents: dict[int, bytes] = {}
    for image in images:
        page = (image[0].start - start) // page_size
        content = msgspec.msgpack.encode([(tile.start, tile.digest) for tile in image])
        contents[page] = contents.get(page, b"") + content
    data, size = tokens.tobytes(), page_size * tokens.itemsize
    pages = [data[end - size : end] for end in range(size, len(data) + 1, size)]
    for page, content in contents.items():
        if 0 <= page < len(pages):
            pages[page] += content
    return [parent := sha256(parent + page).digest() for page in pages]


def reusable_pages(first_predicted: int, page_size: int) -> int:
    """Returns how many pages may come from a cache, if logits must predict this position onward.

    Pages hold no logits, so the token before that position has to be run.
    """
    return (first_predicted - 1) // page_size


def common_length(ours: Iterable[object], theirs: Iterable[object]) -> int:
    """Returns how many leading tokens two sequences share."""
    return sum(takewhile(bool, map(eq, ours, theirs)))


def count_held(names: Sequence[bytes], held: Container[bytes]) -> int:
    """Counts the leading hashes in `held`, which has every parent of each page that it has."""
    if not names or names[0] not in held:  # as most workers answer for most prompts
        return 0
    return bisect_left(names, True, 1, key=lambda name: name not in held)

"""Images between services. Names and places always travel, and pixels only if they are needed."""

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from itertools import chain
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace


class Tile(Struct, frozen=True, array_like=True):
    """A tile is a square of an image, whose embeddings stand for tokens `start` to `end`."""

    start: int
    end: int
    digest: Annotated[bytes, Meta(min_length=32, max_length=32)]
    pixels: bytes = b""  # a byte for each channel, row and column


Image = Annotated[tuple[Tile, ...], Meta(min_length=1)]
Images = tuple[Image, ...]


def digest_of(pixels: bytes) -> bytes:
    return sha256(pixels).digest()


def tiles_of(images: Iterable[Image]) -> Iterator[Tile]:
    return chain.from_iterable(images)


def with_pixels(images: Iterable[Image], pixels_of: Callable[[Tile], bytes]) -> Images:
    return tuple(tuple(replace(tile, pixels=pixels_of(tile)) for tile in each) for each in images)


# The choices of a request, and the turns of a chat, repeat their images. So a worker keeps the
# pixels of each gateway's last request that had any, and the gateway does not send those again.
# Both ends see the same requests in the same order, and start afresh with each connection.


class SentPixels:
    """It is the gateway's record of the pixels that a worker has."""

    def __init__(self) -> None:
        self._root, self._digests = b"", set[bytes]()

    def shorten(self, root: bytes, images: Images) -> Images:
        if not images:
            return images
        known = self._digests if root == self._root else set()  # tenants share nothing
        self._root, self._digests = root, {tile.digest for tile in tiles_of(images)}
        return with_pixels(images, lambda tile: b"" if tile.digest in known else tile.pixels)


class ReceivedPixels:
    """It is a worker's store of the pixels that a gateway has sent."""

    def __init__(self) -> None:
        self._pixels: dict[bytes, bytes] = {}

    def restore(self, images: Images) -> Images:
        if not images:
            return images
        images = with_pixels(images, lambda tile: tile.pixels or self._pixels.get(tile.digest, b""))
        self._pixels = {tile.digest: tile.pixels for tile in tiles_of(images)}
        return images

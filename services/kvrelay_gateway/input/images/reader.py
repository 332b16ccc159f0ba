"""Cuts a request's images into tiles, with the model's own processor, and puts them in prompts."""

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from hashlib import sha256
from itertools import groupby
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvrelay.options import GatewayOptions
from kvrelay.protocol.images import Image, Images, Tile, digest_of
from kvrelay.protocol.messages import MAX_FRAME_BYTES
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.input.images.decoding import decode_picture
from kvrelay_gateway.input.images.sources import DOWNLOAD_SECONDS, BadImage, ImageSources
from kvrelay_gateway.input.messages import ImageUrl

MAX_TILE_BYTES = MAX_FRAME_BYTES * 7 // 8  # of a request; its tokens share the frame
RECENT_PICTURES = 16  # a chat sends its images again with every turn


class Picture(NamedTuple):
    tokens: list[int]  # that take the place of its one image token
    tiles: Image  # placed among those


class ImageReader:
    """It is safe to call from several threads."""

    def __init__(self, processor: Any, options: GatewayOptions) -> None:
        """`processor` is None for a model that takes no images."""
        self._processor, self._options = processor, options
        self._sources = ImageSources(options.allowed_image_host, options.max_image_bytes)
        self._recent: OrderedDict[Hashable, Picture] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, field: str, urls: Sequence[ImageUrl], scope: Hashable = None) -> list[Picture]:
        """Only a cache scope's own files are spared decoding, or timing would tell of another's."""
        if urls and not self._processor:
            raise bad_field(field, "this model takes no images")
        if len(urls) > (most := self._options.max_images):
            raise bad_field(field, f"{len(urls)} images are more than {most} (--max-images)")
        pictures, tile_bytes, download_seconds = [], 0, float(DOWNLOAD_SECONDS)
        for number, url in enumerate(urls, 1):
            try:
                deadline = time.monotonic() + download_seconds
                file = self._sources.read(url.url, deadline)
                download_seconds = deadline - time.monotonic()
                pictures.append(self._picture(file, url.detail != "low", scope))
            except BadImage as error:
                raise bad_field(field, f"image {number} {error}", "invalid_image") from error
            tile_bytes += sum(len(tile.pixels) for tile in pictures[-1].tiles)
            if tile_bytes > MAX_TILE_BYTES:
                raise bad_field(field, f"its images' tiles have more than {MAX_TILE_BYTES} bytes")
        return pictures

    def _picture(self, file: bytes, is_split: bool, scope: Hashable) -> Picture:
        key = scope, sha256(file).digest(), is_split
        with self._lock:
            picture = self._recent.get(key)
        picture = picture or self._cut(file, is_split)
        if scope is not None:
            with self._lock:
                self._recent[key] = picture
                self._recent.move_to_end(key)
                if len(self._recent) > RECENT_PICTURES:
                    self._recent.popitem(last=False)
        return picture

    def _cut(self, file: bytes, is_split: bool) -> Picture:
        processor = self._processor
        inputs = processor(
            text=processor.image_token,
            images=decode_picture(file, self._options.max_image_pixels),
            add_special_tokens=False,
            # Tiles travel as bytes, a quarter of the size, and a worker does the arithmetic.
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            **({} if is_split else {"do_image_splitting": False}),
        )
        tokens, tiles, end = inputs["input_ids"][0], [], 0
        squares = iter(inputs["pixel_values"][0])
        for token, run in groupby(tokens):
            start, end = end, end + len(list(run))
            if token == processor.image_token_id:
                pixels = next(squares).tobytes()
                tiles.append(Tile(start, end, digest_of(pixels), pixels))
        return Picture(tokens, tuple(tiles))


def place_pictures(
    field: str, tokens: list[int], image_token: int | None, pictures: Sequence[Picture]
) -> tuple[list[int], Images]:
    """Puts each picture where the prompt has an image token."""
    places = [at for at, token in enumerate(tokens) if token == image_token]
    if len(places) != len(pictures):
        counts = f"{len(pictures)} image(s), and the prompt has {len(places)} <image> token(s)"
        raise bad_field(field, f"holds {counts}; each image needs exactly one")
    placed: list[int] = []
    images, taken = [], 0
    for place, picture in zip(places, pictures, strict=True):
        placed += tokens[taken:place]
        at, taken = len(placed), place + 1
        images.append(tuple(replace(x, start=at + x.start, end=at + x.end) for x in picture.tiles))
        placed += picture.tokens
    return placed + tokens[taken:], tuple(images)

"""From an image's file to the RGB picture that a viewer would show."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from kvrelay_gateway.input.images.sources import BadImage

# Pillow knows many more, and reads some of those by running other programs.
FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"
MAX_SIDE = 2**16  # resizing takes memory by the longest side, however few the pixels are


def decode_picture(file: bytes, max_pixels: int) -> Image.Image:
    """An animation or a document gives its first frame."""
    too_large = f"more than {max_pixels} pixels (--max-image-pixels)"
    try:
        picture = Image.open(io.BytesIO(file), formats=FORMATS)  # which reads only the header
        width, height = picture.size
        if width * height > max_pixels:
            raise BadImage(f"is {width} by {height}, which is {too_large}")
        if max(width, height) > MAX_SIDE:
            raise BadImage(f"is {width} by {height}, and a side may be at most {MAX_SIDE}")
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        return _in_rgb(picture)
    except BadImage:
        raise
    except UnidentifiedImageError as error:
        raise BadImage(f"is not a file in one of these formats: {', '.join(FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise BadImage(f"has {too_large}, or than Pillow opens") from error
    except Exception as error:  # each of Pillow's decoders has its own ways to fail
        raise BadImage(f"is damaged or cut short: {error!s:.200}") from error


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode in ("I", "F"):
        raise BadImage("has 32-bit or signed samples, whose white is not known; save it as PNG")
    if picture.mode.startswith("I;16"):  # `convert` would clip it to white
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture.convert("RGB")

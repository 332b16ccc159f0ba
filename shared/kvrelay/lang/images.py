"""Whatever a program gives as an image, as a URL that any back end takes."""

import base64
import io
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import PIL.Image

ImageSource: TypeAlias = "str | os.PathLike[str] | bytes | PIL.Image.Image"


def image_url(source: ImageSource) -> str:
    if isinstance(source, str) and re.match(r"https?://|data:", source, re.IGNORECASE):
        return source
    from PIL import Image, UnidentifiedImageError  # here, so that `import kvrelay` stays light

    if isinstance(source, Image.Image):
        in_png = source.convert("RGB") if source.mode in ("CMYK", "YCbCr", "HSV") else source
        in_png.save(buffer := io.BytesIO(), "PNG", exif=source.getexif())
        file = buffer.getvalue()
    else:
        file = source if isinstance(source, bytes) else Path(source).expanduser().read_bytes()
    try:
        format = Image.open(io.BytesIO(file)).format or ""
    except UnidentifiedImageError as error:
        what = "the bytes are" if isinstance(source, bytes) else f"{source} is"
        raise ValueError(f"{what} not an image in a known format") from error
    kind = "jpeg" if format == "MPO" else format.lower()  # a camera's JPEG, with more behind it
    return f"data:image/{kind};base64,{base64.b64encode(file).decode()}"

"""Images as people save and send them, and the limits on them."""

import base64
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from kvrelay.errors import StartupError
from kvrelay.options import GatewayOptions
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.input.images import reader
from kvrelay_gateway.input.images.decoding import FORMATS, decode_picture
from kvrelay_gateway.input.images.memory import ImageMemory
from kvrelay_gateway.input.images.reader import ImageReader
from kvrelay_gateway.input.images.sources import BadImage, ImageSources
from kvrelay_gateway.input.messages import ImageUrl
from tests.support.images import TEMPLATE, TILE_SIDE, TILE_TOKENS, data_url, picture, saved
from tests.support.jobs import make_job

PLAIN = picture(size=(96, 64))
GREY = PLAIN.convert("L")
FILE = saved(PLAIN)
BASE64 = base64.b64encode(FILE).decode()


def turned(orientation, undo, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    options = JPEG if format == "JPEG" else {"lossless": True}
    return saved(PLAIN.transpose(undo), format, exif=exif, **options)


def with_more_frames(format, **options):
    return saved(PLAIN, format, save_all=True, append_images=[picture(5, PLAIN.size)], **options)


def with_hole(image, fill):
    image = image.copy()
    image.paste(fill, (0, 0, 24, 16))
    return image


PALETTE = PLAIN.quantize(16)
ON_WHITE = with_hole(PLAIN, (255, 255, 255))
GREY_16 = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
BIG_ENDIAN = Image.frombytes("I;16B", GREY.size, np.asarray(GREY_16).astype(">u2").tobytes())
JPEG = {"quality": 100, "subsampling": 0}
SAVED = {
    "jpeg": (saved(PLAIN, "JPEG", **JPEG), PLAIN),
    "progressive": (saved(PLAIN, "JPEG", progressive=True, **JPEG), PLAIN),
    "a camera's pair": (with_more_frames("MPO", **JPEG), PLAIN),
    "a video after it": (saved(PLAIN, "JPEG", **JPEG) + b"ftypmp42" * 100, PLAIN),
    "damaged exif": (saved(PLAIN, "JPEG", exif=b"Exif\0\0junk", **JPEG), PLAIN),
    "cmyk": (saved(PLAIN.convert("CMYK"), "JPEG", **JPEG), PLAIN),
    "bmp": (saved(PLAIN, "BMP"), PLAIN),
    "tiff of pages": (with_more_frames("TIFF", compression="tiff_lzw"), PLAIN),
    "grey": (saved(GREY), GREY),
    "one bit": (saved(GREY.convert("1")), GREY.convert("1")),
    "16 bits": (saved(GREY_16), GREY),
    "16 bits, big-endian": (saved(BIG_ENDIAN, "TIFF"), GREY),
    "palette": (saved(PALETTE), PLAIN),
    "alpha": (saved(with_hole(PLAIN.convert("RGBA"), (0, 0, 0, 0))), ON_WHITE),
    "grey and alpha": (saved(with_hole(GREY.convert("LA"), (0, 0))), ON_WHITE.convert("L")),
    "a clear colour": (saved(PALETTE, "GIF", transparency=PALETTE.getpixel((0, 0))), ON_WHITE),
    **{
        f"animated {format}": (with_more_frames(format, lossless=True), PLAIN)
        for format in ("GIF", "PNG", "WEBP")
    },
    **{
        f"{format} of orientation {orientation}": (turned(orientation, undo, format), PLAIN)
        for format in ("JPEG", "PNG", "WEBP", "TIFF")
        for orientation, undo in [
            (2, Image.Transpose.FLIP_LEFT_RIGHT),
            (3, Image.Transpose.ROTATE_180),
            (6, Image.Transpose.ROTATE_90),
            (8, Image.Transpose.ROTATE_270),
        ]
    },
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_file_reads_as_a_viewer_shows_it(kind):
    file, expected = SAVED[kind]
    read = decode_picture(file, 10**6)
    assert (read.mode, read.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(read, int) - np.asarray(expected.convert("RGB"))).max() <= 4


def png_header(width, height):
    """With no pixels behind it, so that decoding would report damage."""
    chunk = b"IHDR" + struct.pack(">II", width, height) + FILE[24:29]
    return FILE[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + FILE[33:]


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        (png_header(1001, 1000), "1001 by 1000.*--max-image-pixels"),
        (png_header(2**30, 2**30), "--max-image-pixels"),
        (png_header(1, 70_000), "a side"),
        (FILE[:-40], "cut short"),
        (b"", "formats"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "formats"),
        (saved(PLAIN, "EPS"), "formats"),
        (saved(GREY.convert("F"), "TIFF"), "32-bit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(file, reason):
    with pytest.raises(BadImage, match=reason):
        decode_picture(file, 10**6)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@given(st.sampled_from(FORMATS), st.dictionaries(st.integers(0, 200), st.integers(0, 255)))
def test_a_damaged_file_is_read_or_refused(format, damage):
    file = bytearray(saved(PLAIN, format))
    for at, byte in damage.items():
        file[at % len(file)] = byte
    try:
        read = decode_picture(bytes(file), 10**6)
    except BadImage:
        return
    assert read.mode == "RGB"


@pytest.mark.parametrize(
    "source",
    [
        BASE64,
        BASE64.rstrip("="),
        base64.urlsafe_b64encode(FILE).decode(),
        base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        f"data:image/jpeg;base64,{BASE64}\n",
        f" DATA:image/png;charset=utf-8;BASE64, {BASE64}",
        f"data:;base64,{BASE64}",
    ],
    ids=range(7),
)
def test_base64_as_clients_write_it(source):
    assert ImageSources((), len(FILE)).read(source, 0) == FILE
    with pytest.raises(BadImage, match="--max-image-bytes"):
        ImageSources((), len(FILE) - 1).read(source, 0)


@pytest.mark.parametrize("host", ["", "http://a.example", "*.example", "a.example:x", "a@b"])
def test_an_allowed_host_must_be_a_host(host):
    with pytest.raises(StartupError, match="--allowed-image-host"):
        ImageSources([host], 1)


@pytest.mark.parametrize(
    "size", [(1, 1), (3, 3), (3, 100), (100, 3), (5000, 1), (90, 70), (41, 80)]
)
def test_tiles_and_tokens_are_the_processors(idefics, size):
    image = picture(size=size)
    (read,) = ImageReader(idefics.processor, GatewayOptions()).read(
        "x", [ImageUrl(data_url(image))]
    )
    shown = idefics.show("<image>", image)
    assert (read.tokens, (read.tiles,)) == (shown.tokens, shown.images)


def test_the_processor_has_the_checkpoints_settings(idefics):
    processor, cutter = idefics.processor, idefics.processor.image_processor
    assert (processor.image_seq_len, processor.chat_template) == (TILE_TOKENS, TEMPLATE)
    assert (cutter.max_image_size["longest_edge"], cutter.image_std[0]) == (TILE_SIDE, 0.2)


def test_only_a_tenants_own_recent_files_are_spared_decoding(idefics):
    images, urls = ImageReader(idefics.processor, GatewayOptions()), [ImageUrl(BASE64)]
    first, again, other = (images.read("x", urls, tenant)[0] for tenant in "aab")
    assert again is first
    assert other == first and other is not first
    assert images.read("x", urls)[0] is not images.read("x", urls)[0]
    for seed in range(1, 1 + reader.RECENT_PICTURES):
        images.read("x", [ImageUrl(data_url(picture(seed)))], "a")
    assert images.read("x", urls, "a")[0] is not first


def test_a_requests_tiles_must_fit_a_frame(idefics, monkeypatch):
    monkeypatch.setattr(reader, "MAX_TILE_BYTES", 30_000)
    images = ImageReader(idefics.processor, GatewayOptions())
    assert len(images.read("x", [ImageUrl(BASE64)])) == 1
    with pytest.raises(ApiError, match="more than 30000 bytes"):
        images.read("x", [ImageUrl(BASE64)] * 2)


def test_held_images_are_counted_once_bounded_and_let_go(idefics):
    shown, other = (idefics.show("<image>", picture(seed)) for seed in (1, 2))
    jobs = [make_job([1, 2]) for _ in range(4)]
    for job, each in zip(jobs, (shown, shown, shown, other), strict=True):
        job.images = each.images
    memory, size = ImageMemory(30_000), sum(len(tile.pixels) for tile in shown.images[0])
    with memory.holding_tiles(jobs[:2]):
        with memory.holding_tiles(jobs[2:3]):
            assert memory.held_bytes == size
        with pytest.raises(ApiError) as refusal, memory.holding_tiles(jobs[3:]):
            pass
        assert (refusal.value.status, memory.held_bytes) == (429, size)
    assert memory.held_bytes == 0
    assert [tile.pixels for job in jobs for tile in job.images[0]] == [b""] * 20

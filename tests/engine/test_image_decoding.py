"""However an image was saved, it is decoded as a clean copy would be, or refused by name."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from octavo.errors import InvalidRequest
from octavo.frontend.images import decoding
from octavo.frontend.images.decoding import decode_image

PARAM = "messages[2].content[0]"
RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
GREY = RGB[..., 0]
BLOCKS = RGB[:3, :5].repeat(16, 0).repeat(16, 1)  # JPEG keeps these almost as they are
LOSSLESS = {"PNG": {}, "WEBP": {"lossless": True, "exact": True}}
# What a camera stores for an upright image, by the EXIF standard's table of orientations.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def saved(image, kind, **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    best = {"quality": 100, "subsampling": 0} if kind in ("JPEG", "MPO") else LOSSLESS.get(kind, {})
    image.save(file := io.BytesIO(), kind, **best | options)
    return file.getvalue()


def png(width, height, depth, colour, rows, **chunks):
    """Written from the specification, as Pillow cannot save all of these."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    content = b"\x89PNG\r\n\x1a\n"
    for name, data in {"IHDR": header, **chunks, "IDAT": pixels, "IEND": b""}.items():
        named = name.encode() + data
        content += struct.pack(">I", len(data)) + named + struct.pack(">I", zlib.crc32(named))
    return content


def oriented(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    return exif


def decoded(source):
    image = decode_image(source, PARAM)
    assert (image.mode, image.info, dict(image.getexif())) == ("RGB", {}, {})
    return np.asarray(image).astype(int)


def refusal(source):
    with pytest.raises(InvalidRequest) as raised:
        decode_image(source, PARAM)
    assert raised.value.param == PARAM
    assert PARAM in str(raised.value)
    return str(raised.value)


def on_white(colours, alpha):
    return colours * (alpha / 255) + 255 * (1 - alpha / 255)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_turned_image_comes_upright(kind, orientation):
    content = saved(STORED[orientation](BLOCKS), kind, exif=oriented(orientation))
    for source in (content, Image.open(io.BytesIO(content))):
        np.testing.assert_allclose(decoded(source), BLOCKS, atol=3 if kind == "JPEG" else 0)


@pytest.mark.parametrize("exif", [oriented(0), oriented(9), b"Exif\0\0nonsense"])
def test_odd_tags_leave_an_image_as_it_is(exif):
    np.testing.assert_array_equal(decoded(saved(RGB, "PNG", exif=exif)), RGB)


@pytest.mark.parametrize("kind", LOSSLESS)
def test_transparency_shows_white(kind):
    alpha = RGB[::-1, :, :1]
    found = decoded(saved(np.dstack([RGB, alpha]), kind))
    np.testing.assert_allclose(found, on_white(RGB, alpha), atol=0.5)


@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize("colour", [0, 2, 4, 6], ids=["grey", "rgb", "grey-alpha", "rgba"])
def test_each_kind_of_png(colour, depth):
    colours = RGB if colour & 2 else GREY[..., None]
    alpha = RGB[::-1, :, :1] if colour & 4 else np.array(255)
    samples = np.dstack([colours, alpha]) if colour & 4 else colours
    rows = samples if depth == 8 else (samples.astype(int) * 257).astype(">u2")
    expected = np.broadcast_to(on_white(colours, alpha), RGB.shape)
    np.testing.assert_allclose(decoded(png(40, 24, depth, colour, rows)), expected, atol=0.5)


@pytest.mark.parametrize("depth", [8, 16])
def test_a_transparent_shade_of_grey(depth):
    rows = GREY if depth == 8 else (GREY.astype(int) * 257).astype(">u2")
    found = decoded(png(40, 24, depth, 0, rows, tRNS=struct.pack(">H", rows[0, 0])))
    np.testing.assert_array_equal(found[..., 1], np.where(GREY[0, 0] == GREY, 255, GREY))


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette_with_a_transparent_entry(kind):
    indices, palette = GREY % 8, RGB[0, :8].copy()
    (image := Image.fromarray(indices)).putpalette(palette.tobytes())
    np.testing.assert_array_equal(decoded(saved(image, kind)), palette[indices])
    palette[3] = 255
    np.testing.assert_array_equal(decoded(saved(image, kind, transparency=3)), palette[indices])


def test_jpegs_in_grey_in_cmyk_and_progressive():
    grey = BLOCKS[..., :1].repeat(3, 2)
    np.testing.assert_allclose(decoded(saved(grey[..., 0], "JPEG")), grey, atol=3)
    inks = np.dstack([255 - BLOCKS, np.zeros_like(grey[..., 0])])
    cmyk = Image.frombytes("CMYK", (80, 48), inks.tobytes())
    np.testing.assert_allclose(decoded(saved(cmyk, "JPEG")), BLOCKS, atol=3)
    np.testing.assert_allclose(decoded(saved(BLOCKS, "JPEG", progressive=True)), BLOCKS, atol=3)


@pytest.mark.parametrize("kind", ["MPO", "PNG", "WEBP", "GIF"])
def test_the_first_of_several_frames(kind):
    content = saved(BLOCKS, kind, save_all=True, append_images=[Image.fromarray(~BLOCKS)])
    assert Image.open(io.BytesIO(content)).n_frames == 2
    np.testing.assert_allclose(decoded(content), BLOCKS, atol=3)


def test_a_caller_s_image_is_left_as_it_is():
    (image := Image.fromarray(RGB)).info["comment"] = "mine"
    decode_image(image, PARAM).paste("red", (0, 0, 9, 9))
    assert image.info == {"comment": "mine"}
    np.testing.assert_array_equal(image, RGB)


def test_images_without_pixels_or_a_range():
    assert "0 x 5" in refusal(Image.new("RGB", (0, 5)))
    assert "mode F" in refusal(Image.new("F", (5, 5)))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_file_cut_anywhere_is_refused_unless_all_pixels_are_there(kind):
    whole = decoded(content := saved(RGB, kind))
    for size in [*range(200), *range(200, len(content), 13), *range(len(content))[-30:]]:
        try:
            np.testing.assert_array_equal(decoded(content[:size]), whole)
        except InvalidRequest as error:
            assert error.param == PARAM
    assert "cut off" in refusal(content[: len(content) // 2])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_damaged_file_raises_nothing_but_a_refusal(kind, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 2**20)
    monkeypatch.setattr(decoding, "MAX_JPEG_PIXELS", 2**21)
    content, rng, num_refused = saved(RGB, kind, exif=oriented(6)), random.Random(kind), 0
    for _ in range(300):
        damaged = bytearray(content)
        for _ in range(3):
            damaged[rng.randrange(rng.choice([40, 300, len(content)]))] = rng.randrange(256)
        try:
            decoded(bytes(damaged))
        except InvalidRequest:
            num_refused += 1
    assert num_refused > 30


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (saved(RGB, "BMP"), "BMP"),
        (saved(RGB, "TIFF"), "TIFF"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (b"\0\0\0\x20ftypisom", "video"),
        (b"<!DOCTYPE html>", "web page"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "no known format"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named(content, words):
    assert words in refusal(content)


def test_too_many_pixels_are_refused_from_the_header_alone():
    assert "20000 x 20000 pixels" in refusal(png(20_000, 20_000, 8, 2, []))
    jpeg = saved(RGB, "JPEG").replace(struct.pack(">BHH", 8, 24, 40), b"\x08" + b"\xea\x60" * 2, 1)
    assert "60000 x 60000 pixels" in refusal(jpeg)
    gif = saved(RGB, "GIF")
    assert "pixels" in refusal(gif[:6] + b"\xff" * 4 + gif[10:])


def test_a_photo_of_200_megapixels_is_halved():
    content = saved(Image.new("L", (16_320, 12_240), 90), "JPEG")
    image = decode_image(content, PARAM)
    assert (image.size, image.getpixel((9, 9))) == ((8160, 6120), (90, 90, 90))

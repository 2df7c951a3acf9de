"""Turns a file, as cameras and programs save it, into the image that a person would see."""

import io
import re
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from octavo.errors import InvalidRequest
from octavo.frontend.images.refusal import image_refusal

MAX_PIXELS = 2**27  # Pillow holds these in 512 MiB
# A larger JPEG is decoded at half its width and height. Phones take up to 200 megapixels.
MAX_JPEG_PIXELS = 2**28

# By what a file begins with. `Image.open` has a limit on pixels that only a global can change.
_READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    rb"\xff\xd8\xff": JpegImageFile,  # also the first image of an MPO
    rb"\x89PNG": PngImageFile,
    rb"RIFF....WEBP": WebPImageFile,
    rb"GIF8[79]a": GifImageFile,
}
_OTHER_FILES = {
    rb"\Z": "empty",
    rb"....ftyp(hei|hev|mif1|msf1)": "HEIC",
    rb"....ftypavi": "AVIF",
    rb"....ftyp|\x1aE\xdf\xa3|RIFF....(AVI |WAVE)|ID3|OggS": "video or audio",
    rb"II\*\0|MM\0\*": "TIFF",
    rb"BM": "BMP",
    rb"%PDF": "a PDF",
    rb"(\xef\xbb\xbf)?\s*<": "SVG or a web page",
    rb"/9j/|iVBOR|UklGR|R0lGO": "base64 that was not decoded",
}
# By EXIF's orientation. `ImageOps.exif_transpose` also rewrites the tags, and fails on odd ones.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(source: bytes | Image.Image, param: str) -> Image.Image:
    """An upright 8-bit RGB image without metadata. An animation gives its first frame.

    Raises `InvalidRequest` that names `param`. A given `Image` is left as it is.
    """
    try:
        image = source if isinstance(source, Image.Image) else _open(source, param)
        _check(image, param)
        image.load()
        turn = _turn_of(image)
        rgb = _as_rgb(image)
    except InvalidRequest:
        raise
    except Image.DecompressionBombError:
        raise image_refusal(param, f"it has more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's readers raise many kinds on a damaged file
        raise image_refusal(param, f"the file is cut off or damaged ({error!s:.100})") from None
    if turn is not None:
        rgb = rgb.transpose(turn)
    elif rgb is image:  # it may be the caller's, and it keeps its file's tags
        rgb = rgb.copy()
    rgb.info = {}
    return rgb


def _open(content: bytes, param: str) -> Image.Image:
    """Reads only the header."""
    for sign, reader in _READERS.items():
        if re.match(sign, content, re.DOTALL):
            image = reader(io.BytesIO(content))
            if reader is JpegImageFile and MAX_PIXELS < _num_pixels(image) <= MAX_JPEG_PIXELS:
                image.draft(None, (image.width // 2, image.height // 2))
            return image
    kinds = (kind for sign, kind in _OTHER_FILES.items() if re.match(sign, content, re.DOTALL))
    kind = next(kinds, "of no known format")
    raise image_refusal(param, f"the file is {kind}. Send a JPEG, PNG, WebP or GIF")


def _check(image: Image.Image, param: str) -> None:
    if not 0 < _num_pixels(image) <= MAX_PIXELS:
        raise image_refusal(
            param,
            f"it has {image.width} x {image.height} pixels, and may have 1 to {MAX_PIXELS:,} "
            f"({MAX_JPEG_PIXELS:,} in a JPEG file)",
        )
    if image.mode in ("I", "F"):
        raise image_refusal(param, f"its mode {image.mode} has no known range: convert it to RGB")


def _num_pixels(image: Image.Image) -> int:
    return image.width * image.height


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # viewers also show an image whose tags are damaged
        return _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow would clip the values at 255, where they need scaling.
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        if (transparent := image.info.get("transparency")) is not None:
            grey[values == transparent] = 255
        return Image.fromarray(grey).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    rgb = Image.new("RGB", image.size, "white")
    rgb.paste(layer, mask=layer)
    return rgb

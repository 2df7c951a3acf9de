"""Reads the bytes that an image's URL stands for, from the places that the operator allows."""

import binascii
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from octavo.frontend.images.refusal import image_refusal

MAX_IMAGE_BYTES = 64 * 2**20
FETCH_TIMEOUT_S = 10.0

_SCHEME = re.compile(r"\s*([a-z]+):", re.IGNORECASE)
# Programs that are given a data: URL in place of base64 put a second header before it.
_DATA_HEADER = re.compile(r"\s*(?:data:[^,]{0,256},)?data:([^,]{0,256}),", re.IGNORECASE)
_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?(/(?!/).*)", re.IGNORECASE | re.DOTALL)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_BASE64 = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
_SLICE_CHARS = 2**18  # decoding holds the interpreter, so other threads get a turn this often


class Sources:
    """Safe across threads."""

    def __init__(self, allowed_domains: Sequence[str] | None, allowed_path: str | None) -> None:
        self._domains = list(allowed_domains or ())
        self._folder = Path(allowed_path).expanduser().resolve() if allowed_path else None

    def read(self, url: str, param: str) -> bytes:
        """Blocks. Raises `InvalidRequest` that names `param`."""
        scheme = _SCHEME.match(url)
        match scheme and scheme[1].lower():
            case "data":
                content = _read_data(url, param)
            case "file":
                content = self._read_file(url.strip(), param)
            case "http" | "https":
                # aiohttp is slow to import, and most servers never fetch.
                from octavo.frontend.images.fetching import Fetch

                fetch = Fetch(self._domains, param, MAX_IMAGE_BYTES, FETCH_TIMEOUT_S)
                content = fetch.run(url.strip())
            case _:
                raise image_refusal(
                    param,
                    f"{url[:40]!r} is not a data:, http:, https: or file: URL. "
                    "Put 'data:image/png;base64,' before bare base64",
                )
        if len(content) > MAX_IMAGE_BYTES:
            raise image_refusal(param, f"it is over the limit of {MAX_IMAGE_BYTES // 2**20} MiB")
        return content

    def _read_file(self, url: str, param: str) -> bytes:
        if self._folder is None:
            raise image_refusal(
                param, "files are read only under --allowed-local-media-path, which is not set"
            )
        if not (found := _FILE_URL.fullmatch(url)):
            raise image_refusal(param, "a file: URL needs a whole path, as in file:///data/a.png")
        try:
            path = Path(os.path.realpath(unquote(found[1], errors="surrogateescape")))
            # This comes first, so that the answer does not tell which other files exist.
            if is_inside := path.is_relative_to(self._folder):
                content = _read_regular_file(path)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or "its name is not valid"
            raise image_refusal(param, f"the file cannot be read ({reason})") from None
        if not is_inside:
            raise image_refusal(param, "the file is not under --allowed-local-media-path")
        if content is None:
            raise image_refusal(param, "the path is not that of a regular file")
        return content


def _read_regular_file(path: Path) -> bytes | None:
    """At most one byte more than the limit. None for a folder, a pipe or a device."""
    # Opening a pipe would otherwise wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return None
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(min(status.st_size, MAX_IMAGE_BYTES + 1))
    finally:
        os.close(descriptor)


def _read_data(url: str, param: str) -> bytes:
    """The media type is often wrong, so the bytes decide what kind of image it is."""
    if not (header := _DATA_HEADER.match(url)):
        raise image_refusal(param, "a data: URL has the form data:image/png;base64,<the file>")
    media_type, *options = (word.strip() for word in header[1].lower().split(";"))
    if (kind := media_type.partition("/")[0]) in ("audio", "video"):
        raise image_refusal(param, f"it is {kind}, which is not supported")
    slices = _unescaped_slices(url, header.end())
    if "base64" not in (media_type, *options):
        return b"".join(slices)
    if url.startswith(("b'", 'b"'), header.end()):
        raise image_refusal(param, "its base64 is inside Python's b'...': call .decode() on it")
    decoded, left_over = [], b""
    for piece in slices:
        # Line breaks, missing padding and the URL-safe alphabet are all common.
        digits = left_over + piece.translate(_FROM_URL_SAFE, b" \t\r\n=")
        if strange := digits.translate(None, _BASE64):
            raise image_refusal(param, f"its base64 has the character {chr(strange[0])!a}")
        whole = len(digits) - len(digits) % 4
        decoded.append(binascii.a2b_base64(digits[:whole]))
        left_over = digits[whole:]
    if len(left_over) == 1:
        raise image_refusal(param, "its base64 is cut off")
    return b"".join([*decoded, binascii.a2b_base64(left_over + b"==")])


def _unescaped_slices(url: str, start: int) -> Iterator[bytes]:
    while start < len(url):
        end = start + _SLICE_CHARS
        if end < len(url) and (escape := url.find("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(url[start:end].encode(errors="replace"))
        start = end

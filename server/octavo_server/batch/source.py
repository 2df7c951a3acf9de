"""Reads the input once, line by line, from a file, a pipe or a URL."""

import io
import re
import sys
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from typing import BinaryIO

from octavo.errors import StartupError
from octavo_server.api.body_limits import MAX_BODY_BYTES_WITH_IMAGES

MAX_LINE_BYTES = MAX_BODY_BYTES_WITH_IMAGES
_TIMEOUT_S = 60


def read_lines(place: str) -> Iterator[tuple[int, bytes | None]]:
    """Each line that is not blank, after its number. None stands for one that is too long."""
    try:
        # Bytes that are not UTF-8 are passed on, so that only their own line fails.
        with io.TextIOWrapper(source := _open(place), "utf-8", "surrogateescape") as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES), ""), 1):
                if _is_cut(line):
                    while _is_cut(text.readline(MAX_LINE_BYTES)):
                        pass
                    yield number, None
                elif line := line.strip("\ufeff \t\n"):  # joined files have a mark each
                    yield number, line.encode(errors="surrogateescape")
            if num_missing := getattr(source, "length", 0):  # http.client lets this pass
                raise HTTPException(f"the download ended {num_missing:,} bytes early")
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"{shown(place)} cannot be read: {reason}.") from None


def shown(place: str) -> str:
    """Without a URL's password and query, which may be a signature."""
    if place == "-":
        return "Standard input"
    return re.sub(r"(?<=://)[^/]*@", "", place.partition("?")[0]) if "://" in place else place


def _open(place: str) -> BinaryIO:
    if place.startswith(("http://", "https://")):
        return urllib.request.urlopen(place, timeout=_TIMEOUT_S)
    return open(sys.stdin.fileno() if place == "-" else place, "rb", closefd=place != "-")


def _is_cut(piece: str) -> bool:
    return len(piece) == MAX_LINE_BYTES and not piece.endswith("\n")

"""Bounds the memory that bodies take, and the time for which parsing one holds the interpreter."""

import numpy as np
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo_server.api.image_spans import ImageSpans
from octavo_server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
MAX_BYTES_OF_ALL_BODIES = 256 * 2**20
# If the model takes images, the two limits above hold for everything in a body but its images.
MAX_BODY_BYTES_WITH_IMAGES = 64 * 2**20
MAX_BYTES_OF_ALL_IMAGES = 2**30
SMALL_BODY_BYTES = 64 * 2**10  # is taken even when the others have used up all the room
# Far enough below Python's recursion limit that whatever is read can be walked and written again.
MAX_BODY_DEPTH = 256
MAX_BODY_ENTRIES = 1_500_000  # in all its lists and objects
MAX_BODY_PARTS = 200_000  # lists, objects and their fields, which cost more than a list's entries

IMAGE_SPANS = "octavo.image_spans"  # the key in a request's scope

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")], _DEPTH_CHANGES[list(b"]}")] = 1, -1


class LimitBodies:
    """Counts a body's bytes as they come, and until its request has been answered."""

    def __init__(self, app: ASGIApp, takes_images: bool) -> None:
        self._app = app
        self._takes_images = takes_images
        self._num_bytes = self._num_image_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        announced = int(dict(scope.get("headers", ())).get(b"content-length", 0))
        num_bytes = 0
        images = scope[IMAGE_SPANS] = ImageSpans()

        async def receive_within_limits() -> Message:
            nonlocal num_bytes
            self._check_size(announced)
            message = await receive()
            if chunk := message.get("body"):
                num_bytes += len(chunk)
                self._num_bytes += len(chunk)
                if self._takes_images and not 0 < announced <= SMALL_BODY_BYTES:
                    before = images.num_bytes
                    images.feed(chunk)
                    self._num_image_bytes += images.num_bytes - before
                self._check_size(num_bytes)
                self._check_room(num_bytes - images.num_bytes, images.num_bytes)
            return message

        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            self._num_bytes -= num_bytes
            self._num_image_bytes -= images.num_bytes

    def _check_size(self, num_bytes: int) -> None:
        limit = MAX_BODY_BYTES_WITH_IMAGES if self._takes_images else MAX_BODY_BYTES
        if num_bytes > limit:
            raise ApiError(413, f"The body is over the limit of {limit // 2**20} MiB.")

    def _check_room(self, num_text_bytes: int, num_image_bytes: int) -> None:
        if num_text_bytes > MAX_BODY_BYTES:
            limit = f"{MAX_BODY_BYTES // 2**20} MiB"
            raise ApiError(413, f"Apart from any images, the body is over the limit of {limit}.")
        all_text_bytes = self._num_bytes - self._num_image_bytes
        if (num_text_bytes > SMALL_BODY_BYTES and all_text_bytes > MAX_BYTES_OF_ALL_BODIES) or (
            num_image_bytes and self._num_image_bytes > MAX_BYTES_OF_ALL_IMAGES
        ):
            raise ApiError(503, "Too many large requests are open: try again shortly.")


def check_structure(content: bytearray) -> None:
    """Raises `ApiError` for JSON that is too deep or has too many values, without parsing it."""
    if len(content) <= MAX_BODY_PARTS and _num_openings(content) <= MAX_BODY_DEPTH:
        return
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in content else content
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    if np.count_nonzero(marks == ord(",")) >= MAX_BODY_ENTRIES:
        raise ApiError(413, f"The body has more than {MAX_BODY_ENTRIES} values.")
    changes = _DEPTH_CHANGES[marks]
    changes = changes[changes != 0]
    if changes.cumsum(dtype=np.int32).max(initial=0) > MAX_BODY_DEPTH:
        raise ApiError(400, f"The body is nested more than {MAX_BODY_DEPTH} levels deep.")
    if len(changes) // 2 + np.count_nonzero(marks == ord(":")) > MAX_BODY_PARTS:
        raise ApiError(413, f"The body has more than {MAX_BODY_PARTS} lists, objects and fields.")


def _num_openings(content: bytearray) -> int:
    """Of lists and objects, or more. Many times quicker than `count`."""
    return len(content) - len(content.replace(b"[", b"").replace(b"{", b""))

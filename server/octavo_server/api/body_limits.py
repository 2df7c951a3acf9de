"""Bounds the memory that bodies take, and the time for which parsing one holds the interpreter."""

import numpy as np
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo_server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
MAX_BYTES_OF_ALL_BODIES = 256 * 2**20
SMALL_BODY_BYTES = 64 * 2**10  # is taken even when the others have used up all the room
# Far enough below Python's recursion limit that whatever is read can be walked and written again.
MAX_BODY_DEPTH = 256
MAX_BODY_ENTRIES = 1_500_000  # in all its lists and objects
MAX_BODY_PARTS = 200_000  # lists, objects and their fields, which cost more than a list's entries

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")], _DEPTH_CHANGES[list(b"]}")] = 1, -1


class LimitBodies:
    """Counts a body's bytes as they come, and until its request has been answered."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._num_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        announced = int(dict(scope.get("headers", ())).get(b"content-length", 0))
        num_bytes = 0

        async def receive_within_limits() -> Message:
            nonlocal num_bytes
            _check_size(announced)
            message = await receive()
            if more := len(message.get("body", b"")):
                num_bytes += more
                self._num_bytes += more
                _check_size(num_bytes)
                if num_bytes > SMALL_BODY_BYTES and self._num_bytes > MAX_BYTES_OF_ALL_BODIES:
                    raise ApiError(503, "Too many large requests are open: try again shortly.")
            return message

        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            self._num_bytes -= num_bytes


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


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.")

"""The guard for `--api-key`."""

import hashlib
import hmac
import os
from collections.abc import Callable, Sequence

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo_server.errors import ApiError

# Every other path is guarded, so a new route is safe by default.
OPEN_PATHS = frozenset({"/", "/health", "/metrics", "/openapi.json", "/docs"})


class RequireApiKey:
    def __init__(
        self, app: ASGIApp, keys: Sequence[str], refuse: Callable[[ApiError, str], Response]
    ) -> None:
        self._app = app
        self._digests = [_digest(os.fsencode(key)) for key in keys]
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS and not self._knows(scope):
            error = ApiError(401, "Send a valid API key, as a Bearer token or in x-api-key.")
            app = self._refuse(error, scope["path"])
        await app(scope, receive, send)

    def _knows(self, scope: Scope) -> bool:
        offered = []
        for name, value in scope["headers"]:
            if name == b"x-api-key":
                offered.append(_digest(value))
            elif name == b"authorization" and value[:7].lower() == b"bearer ":
                offered.append(_digest(value[7:].strip()))
        return any(hmac.compare_digest(one, key) for one in offered for key in self._digests)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away a key's."""
    return hashlib.sha256(key).digest()

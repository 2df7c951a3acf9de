"""The guard for `--api-key`, and the separate prefix cache that each key gets."""

import dataclasses
import hashlib
import hmac
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.frontend.inputs.validation import check_strings
from octavo.frontend.job import Job
from octavo.pooling_params import PoolingJob
from octavo_server.api.root_path import route_path
from octavo_server.errors import ApiError

# Every other path is guarded, so a new route is safe by default.
OPEN_PATHS = frozenset({"/", "/health", "/metrics", "/openapi.json", "/docs"})
# The entry of a request's scope that stands for its key. A server without keys sets none.
TENANT = "octavo.tenant"

_Job = TypeVar("_Job", Job, PoolingJob)


class RequireApiKey:
    def __init__(
        self, app: ASGIApp, keys: Sequence[str], refuse: Callable[[ApiError, Scope], Response]
    ) -> None:
        self._app = app
        self._digests = sorted({_digest(os.fsencode(key)) for key in keys})
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and route_path(scope) not in OPEN_PATHS:
            if known := self._known_keys(scope):
                # Both keys count if there are two: a gateway may add its own to every client's.
                scope[TENANT] = _digest(b"".join(known))
            else:
                error = ApiError(401, "Send a valid API key, as a Bearer token or in x-api-key.")
                app = self._refuse(error, scope)
        await app(scope, receive, send)

    def _known_keys(self, scope: Scope) -> list[bytes]:
        offered = []
        for name, value in scope["headers"]:
            if name == b"x-api-key":
                offered.append(_digest(value))
            elif name == b"authorization" and value[:7].lower() == b"bearer ":
                offered.append(_digest(value[7:].strip()))
        return [key for key in self._digests if any(hmac.compare_digest(o, key) for o in offered)]


def with_private_cache(job: _Job, scope: Scope) -> _Job:
    salt = private_salt(job.cache_salt, scope)
    return job if salt == job.cache_salt else dataclasses.replace(job, cache_salt=salt)


def private_salt(cache_salt: str | None, scope: Scope) -> str | None:
    """A salt that no client with another key can arrive at."""
    if (tenant := scope.get(TENANT)) is None:
        return cache_salt
    if cache_salt is not None:
        check_strings("cache_salt", [cache_salt], 1)  # its digest would pass at any length
    return _digest(tenant + (cache_salt or "").encode()).hex()


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away a key's."""
    return hashlib.sha256(key).digest()

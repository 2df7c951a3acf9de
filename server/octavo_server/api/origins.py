"""Refuses what a web page sends, unless its origin is listed or it is one of the server's own.

CORS alone only hides the answer from the page: a browser sends a simple POST without asking first.
It names the page in `Origin` on every POST, and other clients send no such header.
"""

import ipaddress
import socket
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo_server.errors import ApiError

# A page can add a header to a request for another origin only after a preflight, which fails.
_PLAYGROUND_HEADER = "x-octavo-playground"
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto")
# Nobody can register a name under these in the public DNS.
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".home.arpa", ".lan")


class RefuseOtherOrigins:
    def __init__(
        self,
        app: ASGIApp,
        allowed: Sequence[str],
        has_keys: bool,
        refuse: Callable[[ApiError, Scope], Response],
    ) -> None:
        self._app = app
        self._allowed = allowed
        self._has_keys = has_keys
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            if (origin := headers.get("origin")) is not None and not self._allows(origin, headers):
                message = (
                    f"A web page of the origin {origin!r:.200} may not call this server: "
                    "list the origin in --allowed-origins."
                )
                app = self._refuse(ApiError(403, message), scope)
        await app(scope, receive, send)

    def _allows(self, origin: str, headers: Headers) -> bool:
        if origin in self._allowed or "*" in self._allowed:
            return True
        # A page that has rebound its name to this server has no key.
        return _is_same_origin(origin, headers) and (
            self._has_keys or not _may_be_rebound(origin, headers)
        )


def _is_same_origin(origin: str, headers: Headers) -> bool:
    """Whether the browser took the page and this server for one origin."""
    if site := headers.get("sec-fetch-site"):  # browsers send it only to HTTPS and to localhost
        return site == "same-origin"
    hosts = headers.get("host", ""), headers.get("x-forwarded-host", "").partition(",")[0]
    _, _, page_host = origin.partition("://")
    is_addressed = any(page_host == host.strip().lower() for host in hosts if host)
    return is_addressed or _PLAYGROUND_HEADER in headers


def _may_be_rebound(origin: str, headers: Headers) -> bool:
    """Whether the page may be a stranger's, whose owner has pointed its name at this server.

    Such a page talks to the server directly, in plain HTTP, with its own name in `Host`. It can
    forge the `X-Forwarded-` headers, but neither `Via` nor its origin's scheme.
    """
    has_passed_tls_proxy = origin.startswith("https://") and any(
        name in headers for name in ("sec-fetch-site", *_PROXY_HEADERS)
    )
    if has_passed_tls_proxy or "via" in headers:
        return False
    return _is_public_name(headers.get("host", "").lower())


def _is_public_name(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        is_private = "." not in name or name.endswith(_PRIVATE_DOMAINS)
        return not is_private and name != socket.gethostname().lower()
    return False

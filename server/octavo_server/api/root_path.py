"""`--root-path`: the prefix under which a proxy shows the server."""

from collections.abc import Sequence
from re import Pattern

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class UnderRootPath:
    """Some proxies strip the prefix and others pass it on. ASGI wants it in the path."""

    def __init__(self, app: ASGIApp, root_path: str, routes: Sequence[Pattern[str]]) -> None:
        self._app = app
        self._root = root_path
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            path = route_path(scope)
            # Under the root path /v1, the route /v1/models only seems to have the prefix.
            is_route = any(route.match(path) for route in self._routes)
            if path == self._root and not is_route:  # the playground's relative links need a slash
                app = RedirectResponse(f"{self._root}/")
            elif is_route or not path.startswith(f"{self._root}/"):
                path = self._root + path
            scope = {**scope, "root_path": self._root, "path": path}
        await app(scope, receive, send)


def route_path(scope: Scope) -> str:
    """The path that a route is declared with."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))

"""Puts the routes, the guards and the error handlers together."""

from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Scope

import octavo
from octavo.errors import InvalidRequest
from octavo_server.api import operations, playground, tokens
from octavo_server.api.anthropic import answer as anthropic
from octavo_server.api.anthropic import messages
from octavo_server.api.auth import RequireApiKey
from octavo_server.api.body_limits import LimitBodies
from octavo_server.api.openai import chat, completions, models
from octavo_server.api.openai import shapes as openai
from octavo_server.api.openai.responses import route as responses
from octavo_server.api.origins import RefuseOtherOrigins
from octavo_server.api.root_path import UnderRootPath, route_path
from octavo_server.api.sending import json_response
from octavo_server.errors import ApiError
from octavo_server.generation.service import Service
from octavo_server.settings import Settings

_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_MODULES = completions, chat, responses, messages, models, tokens, operations, playground
_ROUTES = [each for m in _MODULES for each in m.router.routes if isinstance(each, APIRoute)]


def build_app(
    service: Service, settings: Settings, engine_stall: Callable[[], str | None]
) -> FastAPI:
    """`engine_stall` says why the engine seems stuck, if it does."""
    app = FastAPI(title="Octavo", version=octavo.__version__, redoc_url=None)
    app.state.service = service
    app.state.engine_stall = engine_stall
    # A route that reads its own body is only described by FastAPI, and reached as a plain one:
    # the search for parameters to inject would be a fifth of the cost of taking a request.
    for route in _ROUTES:
        if route.methods == {"POST"}:
            app.add_route(route.path, route.endpoint, ["POST"])
    for module in _MODULES:
        app.include_router(module.router)
    add_guards(app, settings)
    return app


def add_guards(app: FastAPI, settings: Settings) -> None:
    """The root path, origins, keys, the limits on bodies, and each protocol's shape of an error.

    A request meets the guards in the opposite order to that in which they are added.
    """
    for kind in (ApiError, InvalidRequest, HTTPException, Exception):
        app.add_exception_handler(kind, _handle)
    app.add_middleware(LimitBodies)
    if settings.api_key:
        app.add_middleware(RequireApiKey, keys=settings.api_key, refuse=_error_response)
    if settings.allowed_origins:
        # This comes before the key's guard, because a browser's preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
        )
    app.add_middleware(
        RefuseOtherOrigins,
        allowed=settings.allowed_origins,
        has_keys=bool(settings.api_key),
        refuse=_error_response,
    )
    if settings.root_path:
        patterns = [route.path_regex for route in _ROUTES]
        app.add_middleware(UnderRootPath, root_path=settings.root_path, routes=patterns)


async def _handle(request: Request, error: Exception) -> Response:
    scope = request.scope
    match error:
        case ApiError():
            failure = error
        case InvalidRequest():
            failure = ApiError.from_invalid(error)
        case HTTPException():
            asked = f"{request.method} {route_path(scope):.200}"
            failure = ApiError(error.status_code, f"{error.detail}: {asked}")
        case _:
            failure = ApiError(500, "The server failed. Its log has the cause.")
            return _error_response(failure, scope)
    _release_frames(error)
    return _error_response(failure, scope)


def _release_frames(error: BaseException | None) -> None:
    """Through a task they form a cycle, which would keep a refused body in memory for long."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def _error_response(error: ApiError, scope: Scope) -> Response:
    protocol = anthropic if route_path(scope).startswith(messages.router.prefix) else openai
    headers = _HEADERS_BY_STATUS.get(error.status)
    return json_response(protocol.error_body(error), error.status, headers)

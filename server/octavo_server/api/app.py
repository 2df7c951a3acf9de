"""Puts the routes, the guards and the error handlers together."""

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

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
from octavo_server.api.sending import json_response
from octavo_server.errors import ApiError
from octavo_server.generation.service import Service
from octavo_server.settings import Settings

_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def build_app(service: Service, settings: Settings) -> FastAPI:
    app = FastAPI(title="Octavo", version=octavo.__version__, redoc_url=None)
    app.state.service = service
    modules = completions, chat, responses, messages, models, tokens, operations, playground
    # A route that reads its own body is only described by FastAPI, and reached as a plain one:
    # the search for parameters to inject would be a fifth of the cost of taking a request.
    for route in (route for module in modules for route in module.router.routes):
        if isinstance(route, APIRoute) and route.methods == {"POST"}:
            app.add_route(route.path, route.endpoint, ["POST"])
    for module in modules:
        app.include_router(module.router)
    add_guards(app, settings)
    return app


def add_guards(app: FastAPI, settings: Settings) -> None:
    """Keys, origins, the limits on bodies, and each protocol's shape of an error."""
    for kind in (ApiError, InvalidRequest, HTTPException, Exception):
        app.add_exception_handler(kind, _handle)
    app.add_middleware(LimitBodies)
    if settings.api_key:
        app.add_middleware(RequireApiKey, keys=settings.api_key, refuse=_error_response)
    if settings.allowed_origins:
        # Added last, so that it is outermost: a browser's preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
        )


async def _handle(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    match error:
        case ApiError():
            failure = error
        case InvalidRequest():
            failure = ApiError.from_invalid(error)
        case HTTPException():
            failure = ApiError(error.status_code, f"{error.detail}: {request.method} {path:.200}")
        case _:
            return _error_response(ApiError(500, "The server failed. Its log has the cause."), path)
    _release_frames(error)
    return _error_response(failure, path)


def _release_frames(error: BaseException | None) -> None:
    """Through a task they form a cycle, which would keep a refused body in memory for long."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def _error_response(error: ApiError, path: str) -> Response:
    protocol = anthropic if path.startswith(messages.router.prefix) else openai
    headers = _HEADERS_BY_STATUS.get(error.status)
    return json_response(protocol.error_body(error), error.status, headers)

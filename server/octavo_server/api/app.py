"""Puts the routes, the guards and the error handlers together."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Scope

import octavo
from octavo_server.api import adapters, operations, playground, tokens, training
from octavo_server.api.anthropic import messages
from octavo_server.api.anthropic.answers import MessagesError
from octavo_server.api.auth import RequireApiKey
from octavo_server.api.body_limits import LimitBodies
from octavo_server.api.description import complete_description
from octavo_server.api.openai import chat, completions, models
from octavo_server.api.openai.answers import ErrorResponse
from octavo_server.api.openai.responses import route as responses
from octavo_server.api.origins import RefuseOtherOrigins
from octavo_server.api.pooling import routes as pooling
from octavo_server.api.root_path import UnderRootPath, route_path
from octavo_server.api.sending import json_response
from octavo_server.errors import REQUEST_ERRORS, ApiError
from octavo_server.request_ids import SendRequestIds, id_headers
from octavo_server.service import Service
from octavo_server.settings import Settings

_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_MODULES = completions, chat, responses, messages, pooling, models, tokens, operations, playground
_ROUTES = [
    route
    for m in (*_MODULES, adapters, training)
    for route in m.router.routes
    if isinstance(route, APIRoute)
]


def build_app(service: Service, settings: Settings) -> FastAPI:
    app = FastAPI(
        title="Octavo",
        version=octavo.__version__,
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
        redoc_url=None,
        separate_input_output_schemas=False,
    )
    app.state.service = service
    for module in _MODULES:
        app.include_router(module.router)
    if settings.allow_runtime_lora_updating:
        app.include_router(adapters.router)
    if settings.enable_training_routes:
        app.include_router(training.router)
    add_guards(app, settings, service.frontend.takes_images)
    complete_description(app, has_keys=bool(settings.api_key))
    return app


def add_guards(app: FastAPI, settings: Settings, takes_images: bool) -> None:
    """The root path, origins, keys, the limits on bodies, and each protocol's shape of an error.

    A request meets the guards in the opposite order to that in which they are added.
    """
    for kind in (*REQUEST_ERRORS, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _handle)
    app.add_middleware(LimitBodies, takes_images=takes_images)
    if settings.api_key:
        app.add_middleware(RequireApiKey, keys=settings.api_key, refuse=_error_response)
    if settings.allowed_origins:
        # This comes before the key's guard, because a browser's preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["x-request-id"] if settings.enable_request_id_headers else [],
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
    if settings.enable_request_id_headers:
        app.add_middleware(SendRequestIds)


async def _handle(request: Request, error: Exception) -> Response:
    scope = request.scope
    if isinstance(error, REQUEST_ERRORS):
        failure = ApiError.of(error)
    elif isinstance(error, HTTPException):
        asked = f"{request.method} {route_path(scope):.200}"
        failure = ApiError(error.status_code, f"{error.detail}: {asked}")
    elif isinstance(error, RequestValidationError):  # Only a query is validated by FastAPI.
        name, problem = str((first := error.errors()[0])["loc"][-1]), first["msg"]
        failure = ApiError(400, f"{name}: {problem}.", name)
    else:
        response = _error_response(
            ApiError(500, "The server failed. Its log has the cause."), scope
        )
        response.raw_headers += id_headers(scope)  # This answer passes through no middleware.
        return response
    _release_frames(error)
    return _error_response(failure, scope)


def _release_frames(error: BaseException | None) -> None:
    """Through a task they form a cycle, which would keep a refused body in memory for long."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def _error_response(error: ApiError, scope: Scope) -> Response:
    shape = MessagesError if route_path(scope).startswith(messages.router.prefix) else ErrorResponse
    headers = _HEADERS_BY_STATUS.get(error.status)
    return json_response(shape.of(error), error.status, headers)

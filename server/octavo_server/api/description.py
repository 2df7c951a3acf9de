"""`/openapi.json`: what FastAPI reads from the routes, plus event streams, errors and the key."""

from typing import Any

from fastapi import FastAPI
from pydantic import TypeAdapter

from octavo_server.api.auth import OPEN_PATHS
from octavo_server.api.schema import ResponseModel

_EVENTS = "text/event-stream"
_REFERENCE = "#/components/schemas/{model}"
_ERRORS = {
    400: "The request is malformed, or asks for what the model cannot do.",
    401: "The server has API keys, and none of them was sent.",
    403: "A web page of an origin that is not allowed sent the request.",
    404: "The server has no such model.",
    413: "The body is too large.",
    500: "The request failed in the server.",
    503: "The queue is full, or the server is stuck or shutting down.",
}
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}

Responses = dict[int | str, dict[str, Any]]


def failing(model: type[ResponseModel], *statuses: int) -> Responses:
    """For a route's `responses`. Without `statuses`, all that a request with a body can get."""
    return {each: {"model": model, "description": _ERRORS[each]} for each in statuses or _ERRORS}


def streaming(events: Any) -> Responses:
    """For a route's `responses`: the type of each event's data, if `stream` is true."""
    schema = TypeAdapter(events).json_schema(mode="serialization", ref_template=_REFERENCE)
    description = "The whole answer or, with `stream`, server-sent events whose data is described."
    return {200: {"description": description, "content": {_EVENTS: {"schema": schema}}}}


def complete_description(app: FastAPI, has_keys: bool) -> None:
    from_routes = app.openapi

    def describe() -> dict[str, Any]:
        if (document := app.openapi_schema) is None:
            _complete(document := from_routes(), has_keys)
        return document

    app.openapi = describe  # type: ignore[method-assign]


def _complete(document: dict[str, Any], has_keys: bool) -> None:
    components = document["components"]
    components["securitySchemes"] = _SECURITY_SCHEMES
    security: list[dict[str, list[str]]] = [{name: []} for name in _SECURITY_SCHEMES]
    # FastAPI's own status for a bad body is never sent.
    del (
        components["schemas"]["HTTPValidationError"],
        components["schemas"]["ValidationError"],
    )
    for path, methods in document["paths"].items():
        for operation in methods.values():
            operation["responses"].pop("422", None)
            if events := operation["responses"]["200"].get("content", {}).get(_EVENTS):
                components["schemas"] = events["schema"].pop("$defs") | components["schemas"]
            if path not in OPEN_PATHS:
                operation["security"] = security if has_keys else [{}, *security]

"""Request bodies. msgspec reads them, several times faster than pydantic for lists of token ids."""

import codecs
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from fastapi import Request
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect

from octavo_server.api.body_limits import check_structure
from octavo_server.api.sending import service_of
from octavo_server.api.unreadable import check_is_plain, explain_syntax
from octavo_server.errors import ApiError
from octavo_server.generation.threads import Lane

_LARGE_BYTES = 256 * 2**10  # takes a tenth of a second to tokenize

_Body = TypeVar("_Body", bound=msgspec.Struct)
_T = TypeVar("_T")


async def read_body(request: Request, kind: type[_Body]) -> _Body:
    """Unknown fields are let through, as clients send many that concern only other servers."""
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
    except ClientDisconnect:
        raise ApiError(499, "The client closed the connection.") from None
    if content.startswith(codecs.BOM_UTF8):  # as in a file from Windows
        del content[: len(codecs.BOM_UTF8)]
    request.state.is_large = len(content) > _LARGE_BYTES
    if request.state.is_large:
        return await in_thread(request, _decode, content, request.headers, kind)
    return _decode(content, request.headers, kind)


def lane_of(request: Request) -> Lane:
    """For the slow work on a body that has been read."""
    return "large" if request.state.is_large else "ordinary"


async def in_thread(request: Request, work: Callable[..., _T], *arguments: Any) -> _T:
    return await service_of(request).threads.run(lane_of(request), work, *arguments)


def takes(kind: type[msgspec.Struct]) -> dict[str, Any]:
    """A route's `openapi_extra`, which describes its body."""
    schema = msgspec.json.schema(kind)
    content = {"application/json": {"schema": _inlined(schema, schema.pop("$defs"))}}
    return {"requestBody": {"required": True, "content": content}}


def _decode(content: bytearray, headers: Headers, kind: type[_Body]) -> _Body:
    check_is_plain(content, headers)
    check_structure(content)
    try:
        return msgspec.json.decode(content, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise _naming_the_field(str(error)) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(400, explain_syntax(content, headers, error)) from None


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    match schema:
        case {"$ref": str(reference)}:
            return _inlined(definitions[reference.rpartition("/")[2]], definitions)
        case dict():
            return {key: _inlined(value, definitions) for key, value in schema.items()}
        case list():
            return [_inlined(value, definitions) for value in schema]
    return schema


def _naming_the_field(message: str) -> ApiError:
    problem, _, place = message.partition(" - at ")
    path = place.rpartition("`$")[2].strip("`.").replace("[...]", "")
    if missing := re.fullmatch(r"Object missing required field `(.+)`", problem):
        param = f"{path}.{missing[1]}".lstrip(".")
        return ApiError(400, f"{param} is required.", param)
    if problem.startswith("Expected `null`,"):
        return ApiError(400, f"{path} is not supported.", path)
    if unknown := re.fullmatch(r"Invalid (?:enum )?value (.+)", problem):
        return ApiError(400, f"{path} is {unknown[1]:.100}, which is not supported.", path)
    return ApiError(400, f"{path or 'The body'} is invalid: {problem:.200}.", path or None)

"""Request bodies. msgspec reads them, several times faster than pydantic for lists of token ids."""

import re
from typing import Any, TypeVar

import msgspec
import numpy as np
from fastapi import Request
from starlette.requests import ClientDisconnect

from octavo_server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
# Far enough below Python's recursion limit that whatever is read can be walked and written again.
MAX_BODY_DEPTH = 256

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")], _DEPTH_CHANGES[list(b"]}")] = 1, -1

_Body = TypeVar("_Body", bound=msgspec.Struct)


async def read_body(request: Request, kind: type[_Body]) -> _Body:
    """Unknown fields are let through, as clients send many that concern only other servers."""
    too_large = ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > MAX_BODY_BYTES:
                raise too_large
        if _is_too_deep(content):
            raise ApiError(400, f"The body is nested more than {MAX_BODY_DEPTH} levels deep.")
        return msgspec.json.decode(content, type=kind, strict=False)
    except ClientDisconnect:
        raise ApiError(499, "The client closed the connection.") from None
    except msgspec.ValidationError as error:
        raise _naming_the_field(str(error)) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None


def takes(kind: type[msgspec.Struct]) -> dict[str, Any]:
    """A route's `openapi_extra`, which describes its body."""
    schema = msgspec.json.schema(kind)
    content = {"application/json": {"schema": _inlined(schema, schema.pop("$defs"))}}
    return {"requestBody": {"required": True, "content": content}}


def _is_too_deep(content: bytearray) -> bool:
    if content.count(b"[") + content.count(b"{") <= MAX_BODY_DEPTH:
        return False
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_in_string = np.logical_xor.accumulate(marks == ord('"'))
    depths = _DEPTH_CHANGES[marks[~is_in_string]].cumsum(dtype=np.int32)
    return bool(depths.max(initial=0) > MAX_BODY_DEPTH)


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

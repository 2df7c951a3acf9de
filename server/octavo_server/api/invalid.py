"""Turns pydantic's errors into one sentence that names the field."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from octavo_server.errors import ApiError

_Path = tuple[str | int, ...]

# By the first word of an error's type.
_KINDS = {
    "bool": "true or false",
    "dict": "an object",
    "float": "a number",
    "int": "an integer",
    "list": "a list",
    "model": "an object",
    "string": "a string",
}


def explain_invalid(body: Any, error: ValidationError) -> ApiError:
    """Each member of a union has an error. The one that got deepest is the one that was meant."""
    located = [(_locate(body, each), each) for each in error.errors(include_url=False)]
    field = located[0][0][:1]
    path = max((path for path, _ in located if path[:1] == field), key=len)
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:200]
    problem = _problem([each for place, each in located if place == path])
    return ApiError(400, f"{param or 'The body'} {problem}.", param or None)


def _problem(errors: list[ErrorDetails]) -> str:
    for error in errors:
        found, limits = error["input"], error.get("ctx", {})
        match error["type"]:
            case "missing" | "union_tag_not_found":
                return "is required"
            case "refused":
                return error["msg"]
            case "union_tag_invalid":
                return f"is {limits['tag']!r:.100}, which is not supported"
            case "literal_error" if isinstance(found, str):
                return f"is {found!r:.100}, which is not supported"
            case "greater_than_equal":
                return f"must be at least {limits['ge']:.20g}, not {found!r:.40}"
            case "less_than_equal":
                return f"must be at most {limits['le']:.20g}, not {found!r:.40}"
            case "too_long" | "string_too_long":
                return f"is over the limit of {limits['max_length']:,} in length"
    kinds = dict.fromkeys(
        _KINDS.get(each["type"].partition("_")[0]) or each.get("ctx", {}).get("expected")
        for each in errors
    )
    if not (wanted := " or ".join(filter(None, kinds))):
        return f"is invalid: {errors[0]['msg']:.200}"
    if errors[0]["loc"][-1:] == ("[key]",):
        return f"has the key {errors[0]['input']!r:.40}, and each must be {wanted}"
    return f"must be {wanted:.200}"


def _locate(body: Any, error: ErrorDetails) -> _Path:
    location, last = error["loc"], ()  # type: _Path, _Path
    if error["type"] == "missing":
        location, last = location[:-1], location[-1:]
    elif error["type"].startswith("union_tag"):
        last = ("type",)
    path = _path_to(error["input"], body, location)
    return (location[:1] if path is None else path) + last


def _path_to(wanted: Any, value: Any, location: Sequence[str | int]) -> _Path | None:
    """The steps of `location` that lead from `value` to `wanted`. The rest name union members."""
    if not location:
        return () if value is wanted else None
    step, *rest = location
    with suppress(LookupError, TypeError):
        if (onward := _path_to(wanted, value[step], rest)) is not None:
            return step, *onward
    return _path_to(wanted, value, rest)

"""For formats that write values outside JSON: turning them into JSON, and forcing them."""

import ast
import json
from contextlib import suppress
from typing import Any

from octavo.constraints import lark
from octavo.frontend.parsing.scanner import Reading, Scanner, Sink
from octavo.frontend.parsing.tools import ANNOTATIONS, json_type


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_bare_string(scanner: Scanner, closing: str, sink: Sink) -> Reading[bool]:
    """Streams the text up to `closing` as a JSON string. False if it is not closed."""
    sink('"')
    yield from scanner.until(closing, lambda text: sink(dump(text)[1:-1]))
    if is_whole := (yield from scanner.accept(closing)):
        sink('"')
    return is_whole


def typed(text: str, types: set[str]) -> str:
    """`text` as JSON. It stays a string if it can be read as nothing else that fits."""
    # Some templates print values as Python does, and their models answer in kind.
    for load in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            source = json.dumps(load(text.strip()), ensure_ascii=False, allow_nan=False)
            source.encode()  # an unpaired surrogate could not be sent to the client
            kind = json_type(json.loads(source))
            fits = kind in types or (kind == "integer" and "number" in types)
            if kind != "string" and (fits or "string" not in types):
                return source
    return dump(text)


def mended(text: str) -> str:
    """`text` if it is JSON, as it was meant to be; otherwise the nearest JSON."""
    try:
        json.loads(text, parse_constant=int)  # which fails on NaN and Infinity
    except (ValueError, RecursionError):
        return typed(text, set())
    return text.strip()


def is_any_string(schema: Any) -> bool:
    return _limits(schema) in (
        {"type": "string"},
        {"type": ["string", "null"]},
        {"anyOf": [{"type": "string"}, {"type": "null"}]},
    )


def string_choices(schema: Any, closing: str) -> str | None:
    """Lark for the bare strings that `schema` lists, if that is all it does."""
    match {"type": "string", **_limits(schema)}:
        case {"type": "string", "enum": [_, *_] as words, **others} if not others:
            if all(isinstance(word, str) and closing not in word for word in words):
                return f"({' | '.join(map(lark.literal, words))})"
    return None


def _limits(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, dict):
        return {}
    return {key: schema[key] for key in schema.keys() - ANNOTATIONS}

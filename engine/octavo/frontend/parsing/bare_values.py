"""For formats that write values outside JSON: turning them into JSON, and forcing them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from octavo.constraints import lark
from octavo.frontend.chat.call_formats import to_json
from octavo.frontend.parsing.scanner import Reading, Scanner, Sink
from octavo.frontend.parsing.tools import ANNOTATIONS, Tool, json_type

_NOT_STRINGS = {"integer", "number", "boolean", "null", "array", "object"}
_AS_PYTHON_PRINTS = re.compile(r"True|False|None|[\[{(].*[\]})]", re.DOTALL)
_UNREADABLE = ValueError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError


def read_bare_string(scanner: Scanner, closing: str, sink: Sink) -> Reading[bool]:
    """Streams the text up to `closing` as a JSON string. False if it is not closed."""
    sink('"')
    yield from scanner.until(closing, lambda text: sink(to_json(text)[1:-1]))
    if is_whole := (yield from scanner.accept(closing)):
        sink('"')
    return is_whole


def read_typed(scanner: Scanner, closing: str, types: set[str], sink: Sink) -> Reading[bool]:
    """A string streams as it comes. Anything else is converted once it is whole."""
    if types == {"string"}:
        return (yield from read_bare_string(scanner, closing, sink))
    pieces: list[str] = []
    yield from scanner.until(closing, pieces.append)
    if is_whole := (yield from scanner.accept(closing)):
        sink(typed("".join(pieces), types))
    return is_whole


def typed(text: str, types: set[str]) -> str:
    """`text` as JSON. It stays a string if it can be read as nothing else that fits."""
    # Some templates print values as Python does, and their models answer in kind.
    for load in (json.loads, ast.literal_eval):
        with suppress(*_UNREADABLE):
            source = json.dumps(load(text.strip()), ensure_ascii=False, allow_nan=False)
            source.encode()  # an unpaired surrogate could not be sent to the client
            kind = json_type(json.loads(source))
            fits = kind in types or (kind == "integer" and "number" in types)
            if load is json.loads or _AS_PYTHON_PRINTS.fullmatch(text.strip()):
                is_meant = fits or "string" not in types
            else:  # Text such as 0x10 or 1,000 may be Python only by chance.
                is_meant = fits and "string" not in types
            if is_meant and kind != "string":
                return source
    return to_json(text)


def nearest_json(text: str) -> str:
    """`text` if it is JSON, as it was meant to be; otherwise the nearest JSON."""
    try:
        json.loads(text, parse_constant=int)  # which fails on NaN and Infinity
    except (ValueError, RecursionError):
        return typed(text, _NOT_STRINGS)
    return text.strip()


def value_expression(tool: Tool, name: str, schema: Any, closing: str, ending: str) -> str | None:
    """Lark for a value and the tag `closing`, which is forced as the expression `ending`.

    None if the schema could not tell the value's type when it is read back.
    """
    if is_any_string(schema):
        return "bare_string"
    if words := string_choices(schema, closing):
        return f"{words} {ending}"
    alone = tool.standalone(name, schema)
    if alone and (types := tool.types_of(name)) and types <= _NOT_STRINGS:
        return f"{json_or_python(alone, schema)} {ending}"
    return None


def json_or_python(alone: dict[str, Any], schema: Any) -> str:
    """Lark for JSON that fits `alone`. A plain boolean may be Python's, as some templates print."""
    constants = ' | "True" | "False"' if _limits(schema) == {"type": "boolean"} else ""
    return f"({lark.json_value(alone)}{constants})"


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

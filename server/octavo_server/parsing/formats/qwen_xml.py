"""Qwen3-Coder and Qwen3.5: `<function=name>` and `<parameter=name>` tags inside `<tool_call>`.

Strings stand bare, so only the tool's schema can tell the number 1 from the string "1".
"""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from octavo.constraints import lark
from octavo_server.parsing.call_reader import CallReader
from octavo_server.parsing.formats.hermes import END, Hermes
from octavo_server.parsing.scanner import Reading, Scanner, Sink
from octavo_server.parsing.tools import ANNOTATIONS, DEFINITIONS, Tool, json_type

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_NAME = re.compile(r"[^<>\n]*")


class QwenXml(Hermes):
    """Reads Hermes' JSON too, which is forced for schemas that bare strings could not honour."""

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        return (
            f"{super().grammar(tools, parallel)}\n"
            f"bare_string[lazy]: /(?s:.*)/ {lark.literal(_PARAMETER_END)}"
        )

    def _read_call(self, reader: CallReader) -> Reading[bool]:
        scanner, answer = reader.scanner, reader.answer
        if not (yield from scanner.accept_after_space(_FUNCTION)):
            return (yield from reader.read_json_call())
        name = yield from scanner.span(_NAME)
        if not name or not (yield from scanner.accept(">")):
            return False
        reader.start_call(name)
        answer.arguments("{")
        tool = reader.tools.get(name, Tool(name))
        is_whole = yield from _read_parameters(scanner, tool, answer.arguments)
        answer.arguments("}" if is_whole else "")
        answer.end_call(is_whole)
        return True

    def _call_expression(self, tool: Tool) -> str:
        parameters = tool.listed_parameters
        if parameters is None or not all(map(_NAME.fullmatch, [tool.name, *parameters])):
            return super()._call_expression(tool)
        required = tool.arguments_schema.get("required", [])
        parts = [lark.literal(f"{_FUNCTION}{tool.name}>\n")]
        for name, schema in parameters.items():
            if (value := _value_expression(tool, name, schema)) is None:
                return super()._call_expression(tool)
            opening = lark.literal(f"{_PARAMETER}{name}>\n")
            parts.append(rf'({opening} {value} "\n")' + ("" if name in required else "?"))
        return " ".join([*parts, lark.literal(_FUNCTION_END)])


def _read_parameters(scanner: Scanner, tool: Tool, sink: Sink) -> Reading[bool]:
    separator = ""
    while (yield from scanner.accept_after_space(_PARAMETER)):
        name = yield from scanner.span(_NAME)
        if not (yield from scanner.accept(">")):
            return False
        sink(f"{separator}{_dump(name)}: ")
        separator = ", "
        if not (yield from _read_value(scanner, tool.types_of(name), sink)):
            return False
    if (yield from scanner.accept(_FUNCTION_END)) or (yield from scanner.sees(END)):
        return True
    scanner.drop_cut_off(_PARAMETER, _FUNCTION_END)
    return False


def _read_value(scanner: Scanner, types: set[str], sink: Sink) -> Reading[bool]:
    """A string streams as it comes. Anything else is converted once it is whole."""
    if types == {"string"}:
        sink('"')
        is_whole = yield from _read_bare(scanner, lambda text: sink(_dump(text)[1:-1]))
        sink('"' if is_whole else "")
    else:
        pieces: list[str] = []
        is_whole = yield from _read_bare(scanner, pieces.append)
        sink(_typed("".join(pieces), types) if is_whole else "")
    return is_whole


def _read_bare(scanner: Scanner, sink: Sink) -> Reading[bool]:
    """Passes on the text up to the closing tag, less one line break on either side."""
    held = ""

    def hold_last_line_break(text: str) -> None:
        nonlocal held
        text = held + text
        held = "\n" if text.endswith("\n") else ""
        sink(text.removesuffix("\n"))

    yield from scanner.accept("\n")
    yield from scanner.until(_PARAMETER_END, hold_last_line_break)
    return (yield from scanner.accept(_PARAMETER_END))


def _typed(text: str, types: set[str]) -> str:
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
    return _dump(text)


def _value_expression(tool: Tool, name: str, schema: Any) -> str | None:
    """Lark for a value and its closing tag; None if it might not be read back as it was meant."""
    closing = lark.literal("\n" + _PARAMETER_END)
    types = tool.types_of(name)
    if _is_any_string(schema):
        return "bare_string"
    if types == {"string"} and schema.keys() - ANNOTATIONS - {"type"} == {"enum"}:
        values = schema["enum"]
        if isinstance(values, list) and values and all(map(_is_bare_word, values)):
            return f"({' | '.join(map(lark.literal, values))}) {closing}"
    elif types and types <= {"integer", "number", "boolean", "null", "array", "object"}:
        whole = tool.arguments_schema
        definitions = {key: whole[key] for key in DEFINITIONS if key in whole}
        # Other references would lose their target once the value's schema stands alone.
        if not re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', _dump(whole)):
            return f"{lark.json_value(schema | definitions)} {closing}"
    return None


def _is_any_string(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    return {key: schema[key] for key in schema.keys() - ANNOTATIONS} in (
        {"type": "string"},
        {"type": ["string", "null"]},
        {"anyOf": [{"type": "string"}, {"type": "null"}]},
    )


def _is_bare_word(value: object) -> bool:
    return isinstance(value, str) and _PARAMETER_END not in value


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

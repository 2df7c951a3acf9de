"""Qwen3-Coder and Qwen3.5: `<function=name>` and `<parameter=name>` tags inside `<tool_call>`.

Strings stand bare, so only the tool's schema can tell the number 1 from the string "1".
"""

import re
from collections.abc import Sequence

from octavo.constraints import lark
from octavo.frontend.chat.call_formats import to_json
from octavo.frontend.parsing.bare_values import typed, value_expression
from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.formats.hermes import Hermes
from octavo.frontend.parsing.scanner import Reading, Scanner, Sink
from octavo.frontend.parsing.tools import Tool

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_NAME = re.compile(r"[^<>\n]*")


class QwenXml(Hermes):
    """Reads Hermes' JSON too, which is forced for schemas that bare strings could not honour."""

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        return f"{super().grammar(tools, parallel)}\n{self.bare_string_rule(_PARAMETER_END)}"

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
        is_whole = yield from _read_parameters(scanner, tool, self._end, answer.arguments)
        answer.arguments("}" if is_whole else "")
        answer.end_call(is_whole)
        return True

    def _call_expression(self, tool: Tool) -> str:
        parameters = tool.listed_parameters
        if parameters is None or not all(map(_NAME.fullmatch, [tool.name, *parameters])):
            return super()._call_expression(tool)
        parts = [lark.literal(f"{_FUNCTION}{tool.name}>\n")]
        ending = lark.literal("\n" + _PARAMETER_END)
        for name, schema in parameters.items():
            if (value := value_expression(tool, name, schema, _PARAMETER_END, ending)) is None:
                return super()._call_expression(tool)
            opening = lark.literal(f"{_PARAMETER}{name}>\n")
            parts.append(rf'({opening} {value} "\n")' + ("" if tool.requires(name) else "?"))
        return " ".join([*parts, lark.literal(_FUNCTION_END)])


class SeedOss(QwenXml):
    _start, _end = "<seed:tool_call>", "</seed:tool_call>"
    markers = (_start, _end)


def _read_parameters(scanner: Scanner, tool: Tool, end: str, sink: Sink) -> Reading[bool]:
    separator = ""
    while (yield from scanner.accept_after_space(_PARAMETER)):
        name = yield from scanner.span(_NAME)
        if not (yield from scanner.accept(">")):
            return False
        sink(f"{separator}{to_json(name)}: ")
        separator = ", "
        if not (yield from _read_value(scanner, tool.types_of(name), sink)):
            return False
    if (yield from scanner.accept(_FUNCTION_END)) or (yield from scanner.sees(end)):
        return True
    scanner.drop_cut_off(_PARAMETER, _FUNCTION_END)
    return False


def _read_value(scanner: Scanner, types: set[str], sink: Sink) -> Reading[bool]:
    """A string streams as it comes. Anything else is converted once it is whole."""
    if types == {"string"}:
        sink('"')
        is_whole = yield from _read_bare(scanner, lambda text: sink(to_json(text)[1:-1]))
        sink('"' if is_whole else "")
    else:
        pieces: list[str] = []
        is_whole = yield from _read_bare(scanner, pieces.append)
        sink(typed("".join(pieces), types) if is_whole else "")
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

"""DeepSeek-V3.2 and V4: XML-like tags, in which each parameter says whether it is a string."""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import re
from collections.abc import Sequence
from typing import Any

from octavo.constraints import lark
from octavo.frontend.parsing import bare_values
from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.formats.base import ToolFormat, bare_name
from octavo.frontend.parsing.scanner import Reading, Scanner, Sink, discard
from octavo.frontend.parsing.tools import Tool

_DSML = "｜DSML｜"
_INVOKE, _INVOKE_END = f'<{_DSML}invoke name="', f"</{_DSML}invoke>"
_PARAMETER, _PARAMETER_END = f'<{_DSML}parameter name="', f"</{_DSML}parameter>"
_IS_STRING, _IS_JSON = '" string="true">', '" string="false">'
_NAME = re.compile(r'[^"\n]*')


class DeepSeekV4(ToolFormat):
    """Reads a JSON object in place of the parameters too, which is forced where none are listed."""

    markers = (_DSML,)
    _start, _end = f"<{_DSML}tool_calls>", f"</{_DSML}tool_calls>"

    def read(self, reader: CallReader) -> Reading[None]:
        return reader.read_content_and_calls(self._start, self._read_calls)

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        opening, closing = self.markup(self._start + "\n"), self.markup(_INVOKE_END + "\n")
        calls = " | ".join(map(self._call, tools))
        return "\n".join(
            [
                rf'start: "\n\n"? {opening} call{"+" if parallel else ""} {self.markup(self._end)}',
                f"call: {self.markup(_INVOKE)} ({calls}) {closing}",
                self.bare_string_rule(_PARAMETER_END),
            ]
        )

    def _read_calls(self, reader: CallReader) -> Reading[None]:
        scanner, answer = reader.scanner, reader.answer
        while (yield from scanner.accept_after_space(_INVOKE)):
            name = yield from scanner.span(_NAME)
            if not name or not (yield from scanner.accept('">')):
                return
            reader.start_call(name)
            if (yield from scanner.peek_after_space()) == "{":
                yield from reader.read_json_arguments()
            else:
                answer.end_call((yield from _read_parameters(scanner, answer.arguments)))
            yield from scanner.until((_INVOKE, self._end), discard)
            if (yield from scanner.accept(self._end)):
                return
            scanner.start_recording()

    def _call(self, tool: Tool) -> str:
        head = lark.literal(f'{bare_name(tool, _NAME)}">\n')
        listed = tool.listed_parameters
        parameters = [self._parameter(tool, *each) for each in (listed or {}).items()]
        if listed is None or not all(parameters):
            return rf'{head} {lark.json_value(tool.arguments_schema)} "\n"'
        # A call without parameters has an empty line.
        return " ".join([head, *parameters, r'"\n"?'])

    def _parameter(self, tool: Tool, name: str, schema: Any) -> str:
        """Empty if it might not be read back as it was meant."""
        string, other = lark.literal(_IS_STRING), lark.literal(_IS_JSON)
        closing = self.markup(_PARAMETER_END)
        if not _NAME.fullmatch(name):
            return ""
        if bare_values.is_any_string(schema):
            value = f"{string} bare_string"
            value += f' | {other} "null" {closing}' if "null" in tool.types_of(name) else ""
        elif words := bare_values.string_choices(schema, _DSML):
            value = f"{string} {words} {closing}"
        elif (alone := tool.standalone(name, schema)) is not None:
            value = f"{other} {lark.json_value(alone)} {closing}"
        else:
            return ""
        opening = f"{self.markup(_PARAMETER)} {lark.literal(name)}"
        return rf'({opening} ({value}) "\n")' + ("" if tool.requires(name) else "?")


class DeepSeekV32(DeepSeekV4):
    _start, _end = f"<{_DSML}function_calls>", f"</{_DSML}function_calls>"


def _read_parameters(scanner: Scanner, sink: Sink) -> Reading[bool]:
    sink("{")
    separator = ""
    while (yield from scanner.accept_after_space(_PARAMETER)):
        sink(f"{separator}{bare_values.dump((yield from scanner.span(_NAME)))}: ")
        separator = ", "
        if not (yield from _read_value(scanner, sink)):
            return False
    if is_whole := (yield from scanner.accept(_INVOKE_END)):
        sink("}")
    return is_whole


def _read_value(scanner: Scanner, sink: Sink) -> Reading[bool]:
    """A string streams as it comes. Anything else is passed on once it is whole."""
    if (yield from scanner.accept(_IS_STRING)):
        return (yield from bare_values.read_bare_string(scanner, _PARAMETER_END, sink))
    if not (yield from scanner.accept_any((_IS_JSON, '">'))):
        return False
    pieces: list[str] = []
    yield from scanner.until(_PARAMETER_END, pieces.append)
    if is_whole := (yield from scanner.accept(_PARAMETER_END)):
        sink(bare_values.mended("".join(pieces)))
    return is_whole

"""What DeepSeek's DSML and MiniMax's format share: a block of `<invoke name="f">` elements."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from octavo.constraints import lark
from octavo.frontend.chat.call_formats import to_json
from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.formats.base import ToolFormat, bare_name
from octavo.frontend.parsing.scanner import Reading, Scanner, Sink, discard
from octavo.frontend.parsing.tools import Tool

_NAME = re.compile(r'[^"\n]*')


class InvokeFormat(ToolFormat):
    """Reads a JSON object in place of the parameters too, which is forced where none are listed."""

    _start: str
    _end: str
    _invoke: str  # up to the name
    _invoke_end: str
    _parameter: str  # likewise
    _parameter_end: str

    def read(self, reader: CallReader) -> Reading[None]:
        return reader.read_content_and_calls(self._start, self._read_calls)

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        opening, closing = self.markup(self._start + "\n"), self.markup(self._invoke_end + "\n")
        calls = " | ".join(map(self._call, tools))
        return "\n".join(
            [
                rf'start: "\n\n"? {opening} call{"+" if parallel else ""} {self.markup(self._end)}',
                f"call: {self.markup(self._invoke)} ({calls}) {closing}",
                self.bare_string_rule(self._parameter_end),
            ]
        )

    @abstractmethod
    def _read_value(self, scanner: Scanner, types: set[str], sink: Sink) -> Reading[bool]:
        """Reads from the end of a parameter's name through its closing tag."""

    @abstractmethod
    def _value_expression(self, tool: Tool, name: str, schema: Any) -> str | None:
        """Lark for what `_read_value` reads; None if it might not be read back as it was meant."""

    def _read_calls(self, reader: CallReader) -> Reading[None]:
        scanner, answer = reader.scanner, reader.answer
        while (yield from scanner.accept_after_space(self._invoke)):
            name = yield from scanner.span(_NAME)
            if not name or not (yield from scanner.accept('">')):
                return
            reader.start_call(name)
            if (yield from scanner.peek_after_space()) == "{":
                yield from reader.read_json_arguments()
            else:
                tool = reader.tools.get(name, Tool(name))
                answer.end_call((yield from self._read_parameters(scanner, tool, answer.arguments)))
            yield from scanner.until((self._invoke, self._end), discard)
            if (yield from scanner.accept(self._end)):
                return
            scanner.start_recording()

    def _read_parameters(self, scanner: Scanner, tool: Tool, sink: Sink) -> Reading[bool]:
        sink("{")
        separator = ""
        while (yield from scanner.accept_after_space(self._parameter)):
            name = yield from scanner.span(_NAME)
            sink(f"{separator}{to_json(name)}: ")
            separator = ", "
            if not (yield from self._read_value(scanner, tool.types_of(name), sink)):
                return False
        if is_whole := (yield from scanner.accept(self._invoke_end)):
            sink("}")
        return is_whole

    def _call(self, tool: Tool) -> str:
        head = lark.literal(f'{bare_name(tool, _NAME)}">\n')
        listed = tool.listed_parameters
        parameters = [self._parameter_expression(tool, *each) for each in (listed or {}).items()]
        if listed is None or not all(parameters):
            return rf'{head} {lark.json_value(tool.arguments_schema)} "\n"'
        # DeepSeek's call without parameters has an empty line.
        return " ".join([head, *parameters, r'"\n"?'])

    def _parameter_expression(self, tool: Tool, name: str, schema: Any) -> str:
        """Empty if it might not be read back as it was meant."""
        value = self._value_expression(tool, name, schema)
        if value is None or not _NAME.fullmatch(name):
            return ""
        opening = f"{self.markup(self._parameter)} {lark.literal(name)}"
        return rf'({opening} ({value}) "\n")' + ("" if tool.requires(name) else "?")

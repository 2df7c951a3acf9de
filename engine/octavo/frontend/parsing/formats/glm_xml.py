"""GLM-4.5 and later: the name after `<tool_call>`, then pairs of `<arg_key>` and `<arg_value>`.

Strings stand bare, so only the tool's schema can tell the number 1 from the string "1".
"""

import re
from collections.abc import Sequence

from octavo.frontend.chat.call_formats import to_json
from octavo.frontend.parsing import bare_values
from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.formats.base import ToolFormat, bare_name, json_call
from octavo.frontend.parsing.scanner import Reading, Scanner, Sink, discard
from octavo.frontend.parsing.tools import Tool

_NAME = re.compile(r"[^\s<{]*")
_KEY_TEXT = re.compile(r"[^<\n]*")
_GAP = r'"\n"?'  # GLM-4.5 and 4.6 put each tag on a line, and later models do not


class GlmXml(ToolFormat):
    """Reads Hermes' JSON too, which is forced for schemas that bare strings could not honour."""

    _start, _end = "<tool_call>", "</tool_call>"
    _key, _key_end, _value, _value_end = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
    markers: tuple[str, ...] = (_start, _end, _key, _key_end, _value, _value_end)
    ends_thinking: tuple[str, ...] = (_start,)

    def read(self, reader: CallReader) -> Reading[None]:
        return reader.read_content_and_calls(self._start, self._read_call)

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        calls = " | ".join(map(self._call, tools))
        return "\n".join(
            [
                f"start: {self._framed('call+' if parallel else 'call')}",
                f"call: {_GAP} {self.markup(self._start)} ({calls}) {self.markup(self._end)}",
                self.bare_string_rule(self._value_end),
            ]
        )

    def _framed(self, calls: str) -> str:
        """Lark for a whole answer that consists of `calls`."""
        return calls

    def _call(self, tool: Tool) -> str:
        parts = [self.markup(bare_name(tool, _NAME)), _GAP]
        if (parameters := tool.listed_parameters) is None:
            return json_call(tool)
        closing = self._value_end
        for key, schema in parameters.items():
            value = bare_values.value_expression(tool, key, schema, closing, self.markup(closing))
            if value is None or not _KEY_TEXT.fullmatch(key):
                return json_call(tool)
            opening = f"{self.markup(self._key + key + self._key_end)} {_GAP}"
            member = f"({opening} {self.markup(self._value)} {value} {_GAP})"
            parts.append(member + ("" if tool.requires(key) else "?"))
        return " ".join(parts)

    def _read_call(self, reader: CallReader) -> Reading[None]:
        scanner, answer = reader.scanner, reader.answer
        if (yield from scanner.peek_after_space()) == "{":
            if not (yield from reader.read_json_call()):
                return
        else:
            name = yield from scanner.span(_NAME)
            yield from scanner.peek_after_space()
            goes_on = (yield from scanner.sees(self._key)) or (yield from scanner.sees(self._end))
            if not name or not goes_on:
                return
            reader.start_call(name)
            tool = reader.tools.get(name, Tool(name))
            answer.end_call((yield from self._read_arguments(scanner, tool, answer.arguments)))
        yield from scanner.until((self._end, self._start), discard)
        yield from scanner.accept(self._end)

    def _read_arguments(self, scanner: Scanner, tool: Tool, sink: Sink) -> Reading[bool]:
        sink("{")
        separator = ""
        while (yield from scanner.accept_after_space(self._key)):
            key = yield from scanner.span(_KEY_TEXT)
            if not (yield from scanner.accept(self._key_end)):
                return False
            types = yield from self._read_types(scanner, tool.types_of(key))
            if not (yield from scanner.accept_after_space(self._value)):
                return False
            sink(f"{separator}{to_json(key)}: ")
            separator = ", "
            if not (yield from bare_values.read_typed(scanner, self._value_end, types, sink)):
                return False
        if is_whole := (yield from scanner.sees(self._end)):
            sink("}")
        return is_whole

    def _read_types(self, scanner: Scanner, allowed: set[str]) -> Reading[set[str]]:
        """Reads what stands between a key and its value. The schema has `allowed` its types."""
        yield from scanner.peek_after_space()
        return allowed

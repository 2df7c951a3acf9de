"""DeepSeek-V3, R1 and V3.1: calls with JSON arguments, set off by tokens of their own."""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import re
from collections.abc import Sequence

from octavo.constraints import lark
from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.formats.base import ToolFormat, bare_name
from octavo.frontend.parsing.scanner import Reading, Scanner, discard
from octavo.frontend.parsing.tools import Tool

_CALLS, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
_SEPARATOR = "<｜tool▁sep｜>"
_NAME = re.compile(r"[^\s<]*")


class DeepSeekV31(ToolFormat):
    """The name, the separator and the arguments."""

    markers = (_CALLS, _CALLS_END, _CALL, _CALL_END, _SEPARATOR)
    _before_name, _after_name, _after_arguments = "", _SEPARATOR, ""
    _between_calls = ""

    def read(self, reader: CallReader) -> Reading[None]:
        return reader.read_content_and_calls(_CALLS, self._read_calls)

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        more = f"({lark.literal(self._between_calls)} call)*" if parallel else ""
        calls = " | ".join(
            f"{self.markup(bare_name(tool, _NAME) + self._after_name)} "
            + lark.json_value(tool.arguments_schema)
            for tool in tools
        )
        opening, closing = _CALL + self._before_name, self._after_arguments + _CALL_END
        return (
            f"start: {self.markup(_CALLS)} call {more} {self.markup(_CALLS_END)}\n"
            f"call: {self.markup(opening)} ({calls}) {self.markup(closing)}"
        )

    def _read_calls(self, reader: CallReader) -> Reading[None]:
        scanner = reader.scanner
        while name := (yield from self._read_name(scanner)):
            reader.start_call(name)
            yield from reader.read_json_arguments()
            yield from scanner.until((_CALL, _CALLS_END), discard)
            if (yield from scanner.accept(_CALLS_END)):
                return
            scanner.start_recording()

    def _read_name(self, scanner: Scanner) -> Reading[str]:
        if not (yield from scanner.accept_after_space(_CALL + self._before_name)):
            return ""
        name = yield from scanner.span(_NAME)
        return name if (yield from scanner.accept_after_space(self._after_name.strip())) else ""


class DeepSeekV3(DeepSeekV31):
    """The word `function`, the separator, the name, and the arguments in a code block."""

    _before_name, _after_name, _after_arguments = "function" + _SEPARATOR, "\n```json\n", "\n```"
    _between_calls = "\n"

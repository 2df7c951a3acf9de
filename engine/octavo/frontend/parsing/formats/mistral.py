"""Mistral: after `[TOOL_CALLS]`, a JSON list of calls or, since tokenizer 11, `name[ARGS]{...}`."""

import re
from collections.abc import Sequence

from octavo.constraints import lark
from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.formats.base import ToolFormat, json_call
from octavo.frontend.parsing.scanner import Reading
from octavo.frontend.parsing.tools import Tool

_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_NAME = re.compile(r"[^\s\[{]*")


class Mistral(ToolFormat):
    markers = (_CALLS, _CALL_ID, _ARGS)

    def read(self, reader: CallReader) -> Reading[None]:
        return reader.read_content_and_calls(_CALLS, _read_calls)

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        marker = self.markup(_CALLS)
        if _ARGS in self._marker_tokens and all(_NAME.fullmatch(tool.name) for tool in tools):
            start = f"({marker} call)" + ("+" if parallel else "")
            calls = [
                f"{self.markup(tool.name + _ARGS)} {lark.json_value(tool.arguments_schema)}"
                for tool in tools
            ]
        else:
            more = '(", " call)*' if parallel else ""
            start = f'{marker} " "? "[" call {more} "]"'
            calls = [json_call(tool) for tool in tools]
        return f"start: {start}\ncall: {' | '.join(calls)}"


def _read_calls(reader: CallReader) -> Reading[None]:
    if (yield from reader.scanner.peek_after_space()) != "[":
        yield from _read_named_call(reader)
    elif not (yield from reader.scanner.sees(_CALLS)):
        yield from reader.read_json_calls()


def _read_named_call(reader: CallReader) -> Reading[None]:
    scanner = reader.scanner
    name = yield from scanner.span(_NAME)
    if (yield from scanner.accept(_CALL_ID)):
        yield from scanner.span(_NAME)
    if name and ((yield from scanner.accept(_ARGS)) or (yield from scanner.sees("{"))):
        reader.start_call(name)
        yield from reader.read_json_arguments()

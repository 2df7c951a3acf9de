"""Phi-4-mini: a JSON list of calls between `<|tool_call|>` tags, or with no tags at the start.

vLLM's template for it asks for the word `functools` before the list instead.
"""

from collections.abc import Sequence

from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.formats.base import ToolFormat, json_call
from octavo.frontend.parsing.scanner import Reading
from octavo.frontend.parsing.tools import Tool

_START, _END, _WORD = "<|tool_call|>", "<|/tool_call|>", "functools"


class Phi4Mini(ToolFormat):
    markers = (_START, _END)

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.read_unmarked_calls(_read_list)
        yield from reader.read_content_and_calls((_START, _WORD), _read_list)

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        more = '(", " call)*' if parallel else ""
        return "\n".join(
            [
                f'start: {self.markup(_START)} calls {self.markup(_END)} | "{_WORD}" calls',
                f'calls: "[" call {more} "]"',
                f"call: {' | '.join(map(json_call, tools))}",
            ]
        )


def _read_list(reader: CallReader, is_marked: bool = True) -> Reading[None]:
    scanner = reader.scanner
    if (yield from scanner.peek_after_space()) != "[":
        return
    if (yield from reader.read_json_calls(is_marked)):
        yield from scanner.accept_after_space(_END)
        scanner.drop_cut_off(_END)

"""Llama 3: a bare JSON object that opens the answer, or one that follows `<|python_tag|>`."""

from collections.abc import Sequence

from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.formats.base import ToolFormat, json_call
from octavo.frontend.parsing.scanner import Reading
from octavo.frontend.parsing.tools import Tool

_TAG = "<|python_tag|>"


class LlamaJson(ToolFormat):
    markers = (_TAG,)

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.read_unmarked_calls(_read_calls)
        yield from reader.read_content_and_calls(_TAG, _read_calls)

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        # Always one call: Llama 3's templates refuse a history with several in a turn.
        calls = " | ".join(json_call(tool, "parameters") for tool in tools)
        return f"start: ({self.markup(_TAG)})? ({calls})"


def _read_calls(reader: CallReader, is_marked: bool = True) -> Reading[None]:
    while (yield from reader.read_json_call(is_marked)):
        yield from reader.scanner.accept_after_space(";")
        reader.scanner.start_recording()

"""GLM-4: a call is an assistant message whose first line names a tool, with JSON below it."""

import re
from collections.abc import Sequence

from octavo.constraints import lark
from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.formats.base import ToolFormat, bare_name
from octavo.frontend.parsing.scanner import Reading
from octavo.frontend.parsing.tools import Tool

_ASSISTANT = "<|assistant|>"
_NAME = re.compile(r"[^\s<]*")


class Glm4(ToolFormat):
    markers = (_ASSISTANT,)

    def read(self, reader: CallReader) -> Reading[None]:
        reader.scanner.start_recording()
        yield from _read_call(reader)
        reader.give_back()
        yield from reader.read_content_and_calls(_ASSISTANT, _read_call)

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        more = f"({self.markup(_ASSISTANT)} call)*" if parallel else ""
        calls = " | ".join(
            rf'{lark.literal(bare_name(tool, _NAME))} "\n" {lark.json_value(tool.arguments_schema)}'
            for tool in tools
        )
        return f"start: call {more}\ncall: {calls}"


def _read_call(reader: CallReader) -> Reading[None]:
    for name in reader.tools:
        # Some releases of the template leave a space after the name.
        if (yield from reader.scanner.accept_any((name + "\n", name + " \n"))):
            if (yield from reader.scanner.sees("{")):
                reader.start_call(name)
                yield from reader.read_json_arguments()
            return

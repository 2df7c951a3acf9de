"""What every format provides."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from octavo.constraints import lark
from octavo_server.parsing.call_reader import CallReader
from octavo_server.parsing.scanner import Reading
from octavo_server.parsing.tools import Tool


class ToolFormat(ABC):
    markers: tuple[str, ...]  # the text that may be a special token

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._marker_tokens = {m: added_tokens[m] for m in self.markers if m in added_tokens}

    @abstractmethod
    def read(self, reader: CallReader) -> Reading[None]:
        """Reads content and calls to the end of the text."""

    @abstractmethod
    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        """Lark for one call and nothing else, or for one or more if `parallel`."""

    def markup(self, text: str) -> str:
        """Lark for `text`, with each marker as the one token that the model knows it by."""
        return lark.literal(text, self._marker_tokens)


def json_call(tool: Tool, arguments_key: str = "arguments") -> str:
    """Lark for a call written as one JSON object."""
    head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{arguments_key}": '
    return f'{lark.literal(head)} {lark.json_value(tool.arguments_schema)} "}}"'

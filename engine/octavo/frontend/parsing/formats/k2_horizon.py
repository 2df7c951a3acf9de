"""K2-Horizon and Jais 3: GLM's tags under other names, with all calls in one block.

The template's `tool_call_format` may ask for a type beside each key, or for calls in JSON.
"""

from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.formats.glm_xml import GlmXml
from octavo.frontend.parsing.scanner import Reading, Scanner
from octavo.frontend.parsing.think_tags import ThinkTags

# The template opens one of these blocks for each reasoning effort.
THINK = ThinkTags(
    "<ifm|think>",
    "</ifm|think>",
    others=(
        ("<ifm|think_fast>", "</ifm|think_fast>"),
        ("<ifm|think_faster>", "</ifm|think_faster>"),
    ),
)
_BLOCK, _BLOCK_END = "<ifm|tool_calls>", "</ifm|tool_calls>"
_TYPE, _TYPE_END = "<ifm|arg_type>", "</ifm|arg_type>"


class K2Horizon(GlmXml):
    _start, _end = "<ifm|tool_call>", "</ifm|tool_call>"
    _key, _key_end = "<ifm|arg_key>", "</ifm|arg_key>"
    _value, _value_end = "<ifm|arg_value>", "</ifm|arg_value>"
    markers = (
        _BLOCK, _BLOCK_END, _start, _end, _key, _key_end, _TYPE, _TYPE_END, _value, _value_end
    )  # fmt: skip
    stop_markers = ("<|ifm|im_end|>",)
    ends_thinking = (_BLOCK,)

    def read(self, reader: CallReader) -> Reading[None]:
        return reader.read_content_and_calls(_BLOCK, self._read_block)

    def _framed(self, calls: str) -> str:
        return rf'{self.markup(_BLOCK)} {calls} "\n"? {self.markup(_BLOCK_END)}'

    def _read_block(self, reader: CallReader) -> Reading[None]:
        scanner = reader.scanner
        while (yield from scanner.accept_after_space(self._start)):
            yield from self._read_call(reader)
            if scanner.is_recording:  # No call came of it.
                return
            if (yield from scanner.accept_after_space(_BLOCK_END)):
                return
            scanner.drop_cut_off(self._start, _BLOCK_END)
            scanner.start_recording()

    def _read_types(self, scanner: Scanner, allowed: set[str]) -> Reading[set[str]]:
        """A stated type, such as `array[string]`, decides what the schema leaves open."""
        if not (yield from scanner.accept_after_space(_TYPE)):
            return allowed
        pieces: list[str] = []
        yield from scanner.until((_TYPE_END, self._value), pieces.append)
        yield from scanner.accept(_TYPE_END)
        stated = "".join(pieces).partition("[")[0].strip()
        return {stated} if stated in allowed or not allowed else allowed

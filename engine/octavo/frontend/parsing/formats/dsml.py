"""DeepSeek-V3.2 and V4: XML-like tags, in which each parameter says whether it is a string."""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

from typing import Any

from octavo.constraints import lark
from octavo.frontend.parsing import bare_values
from octavo.frontend.parsing.formats.invoke import InvokeFormat
from octavo.frontend.parsing.scanner import Reading, Scanner, Sink
from octavo.frontend.parsing.tools import Tool

_DSML = "｜DSML｜"
_IS_STRING, _IS_JSON = '" string="true">', '" string="false">'


class DeepSeekV4(InvokeFormat):
    markers = (_DSML,)
    _start, _end = f"<{_DSML}tool_calls>", f"</{_DSML}tool_calls>"
    _invoke, _invoke_end = f'<{_DSML}invoke name="', f"</{_DSML}invoke>"
    _parameter, _parameter_end = f'<{_DSML}parameter name="', f"</{_DSML}parameter>"

    def _read_value(self, scanner: Scanner, types: set[str], sink: Sink) -> Reading[bool]:
        """A string streams as it comes. Anything else is passed on once it is whole."""
        if (yield from scanner.accept(_IS_STRING)):
            return (yield from bare_values.read_bare_string(scanner, self._parameter_end, sink))
        if not (yield from scanner.accept_any((_IS_JSON, '">'))):
            return False
        pieces: list[str] = []
        yield from scanner.until(self._parameter_end, pieces.append)
        if is_whole := (yield from scanner.accept(self._parameter_end)):
            sink(bare_values.nearest_json("".join(pieces)))
        return is_whole

    def _value_expression(self, tool: Tool, name: str, schema: Any) -> str | None:
        string, other = lark.literal(_IS_STRING), lark.literal(_IS_JSON)
        closing = self.markup(self._parameter_end)
        if bare_values.is_any_string(schema):
            null = f' | {other} "null" {closing}' if "null" in tool.types_of(name) else ""
            return f"{string} bare_string{null}"
        if words := bare_values.string_choices(schema, _DSML):
            return f"{string} {words} {closing}"
        alone = tool.standalone(name, schema)
        return None if alone is None else f"{other} {lark.json_value(alone)} {closing}"


class DeepSeekV32(DeepSeekV4):
    _start, _end = f"<{_DSML}function_calls>", f"</{_DSML}function_calls>"

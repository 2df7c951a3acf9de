"""Calls written as Python, with keyword arguments: `[weather(city="Oslo"), now()]`."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from octavo.constraints import lark
from octavo.frontend.chat.call_formats import to_json
from octavo.frontend.parsing import bare_values
from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.formats.base import MAX_MEMBERS, ToolFormat, bare_name, member_rules
from octavo.frontend.parsing.python_reading import read_literal
from octavo.frontend.parsing.scanner import SPACE, Reading, Scanner, Sink
from octavo.frontend.parsing.tools import Tool

_NAME = re.compile(r"[\w.-]*")
_SINGLE_QUOTED = r"/'([^'\\\n]|\\['\\nrt])*'/"


class Pythonic(ToolFormat):
    """A list that opens the answer needs no marker, if it starts with one of the request's tools.

    A schema that is more than a list of parameters is forced as `f(**{…})`.
    """

    _start, _end = "<|python_start|>", "<|python_end|>"  # Llama 4's
    _other_starts: tuple[str, ...] = ("<|python_tag|>",)  # Llama 3's
    _needs_markers = False
    _opening, _separator, _closing = "[", ", ", "]"
    markers: tuple[str, ...] = (_start, _end, *_other_starts)

    def read(self, reader: CallReader) -> Reading[None]:
        if not self._needs_markers:
            yield from reader.read_unmarked_calls(self._read_calls)
        starts = (self._start, *self._other_starts)
        yield from reader.read_content_and_calls(starts, self._read_calls)

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        start, end = (self._start, self._end) if self._needs_markers else ("", "")
        more = f"({lark.literal(self._separator)} call)*" if parallel else ""
        opening, closing = self.markup(start + self._opening), self.markup(self._closing + end)
        names = [f"tool_{index}" for index in range(len(tools))]
        rules = [f"start: {opening} call {more} {closing}", f"call: {' | '.join(names)}"]
        for rule, tool in zip(names, tools, strict=True):
            rules += _tool_rules(rule, tool)
        return "\n".join(rules)

    def _read_calls(self, reader: CallReader, is_marked: bool = True) -> Reading[None]:
        scanner = reader.scanner
        if not (yield from scanner.accept_after_space("[")) and not is_marked:
            return
        while (yield from _read_call(reader, is_marked)):
            is_marked = True
            yield from scanner.accept_after_space(",")
            has_ended = yield from scanner.accept_after_space("]")
            if (yield from scanner.accept_after_space(self._end)):
                return
            scanner.drop_cut_off(self._end)
            if has_ended:
                return
            scanner.start_recording()


class Lfm2(Pythonic):
    _start, _end = "<|tool_call_start|>", "<|tool_call_end|>"
    _other_starts = ()
    _needs_markers = True
    markers = (_start, _end)


class Olmo3(Lfm2):
    """A call on each line, with no list around them."""

    _start, _end = "<function_calls>", "</function_calls>"
    _opening, _separator, _closing = "", "\n", ""
    markers = (_start, _end)


def _read_call(reader: CallReader, is_marked: bool) -> Reading[bool]:
    """False if there is no call, or it is not whole."""
    scanner, answer = reader.scanner, reader.answer
    yield from scanner.span(SPACE)
    name = yield from scanner.span(_NAME)
    if not name or not (is_marked or name in reader.tools) or not (yield from scanner.accept("(")):
        return False
    if (yield from scanner.accept_after_space("**")):
        reader.start_call(name)
        is_whole = yield from read_literal(scanner, answer.arguments)
        yield from scanner.accept_after_space(")")
    else:
        key = yield from _read_key(scanner)
        if key is None:
            return False
        reader.start_call(name)
        tool = reader.tools.get(name, Tool(name))
        is_whole = yield from _read_arguments(scanner, tool, key, answer.arguments)
    answer.end_call(is_whole)
    return is_whole


def _read_key(scanner: Scanner) -> Reading[str | None]:
    """The next keyword; empty at the end of the call, and None at anything else."""
    if (yield from scanner.accept_after_space(")")):
        return ""
    key = yield from scanner.span(_NAME)
    return key if key and (yield from scanner.accept_after_space("=")) else None


def _read_arguments(scanner: Scanner, tool: Tool, key: str | None, sink: Sink) -> Reading[bool]:
    sink("{")
    separator = ""
    while key:
        sink(f"{separator}{to_json(key)}: ")
        separator = ", "
        if not (yield from _read_value(scanner, tool.types_of(key), sink)):
            return False
        yield from scanner.accept_after_space(",")
        key = yield from _read_key(scanner)
    if key is None:
        return False
    sink("}")
    return True


def _read_value(scanner: Scanner, types: set[str], sink: Sink) -> Reading[bool]:
    """Some templates put quotes around every value, and their models answer in kind."""
    is_quoted = (yield from scanner.peek_after_space()) in ("'", '"')
    if not is_quoted or not types or "string" in types:
        return (yield from read_literal(scanner, sink))
    pieces: list[str] = []
    if is_whole := (yield from read_literal(scanner, pieces.append)):
        value = bare_values.typed(json.loads(quoted := "".join(pieces)), types)
        sink(quoted if value.startswith('"') else value)
    return is_whole


def _tool_rules(rule: str, tool: Tool) -> Iterator[str]:
    head = f"{rule}: {lark.literal(bare_name(tool, _NAME) + '(')}"
    listed = tool.listed_parameters
    members = {key: _member(tool, key, schema) for key, schema in (listed or {}).items()}
    if listed is None or len(members) > MAX_MEMBERS or not all(members.values()):
        yield f'{head} "**" {lark.json_value(tool.arguments_schema)} ")"'
        return
    arguments, rules = member_rules(rule, tool, members, ", ")
    yield f'{head} {arguments} ")"'
    yield from rules


def _member(tool: Tool, key: str, schema: Any) -> str:
    """Empty if it might not be read back as it was meant."""
    alone = tool.standalone(key, schema)
    if alone is None or not key or not _NAME.fullmatch(key):
        return ""
    quoted = f" | {_SINGLE_QUOTED}" if bare_values.is_any_string(schema) else ""
    return f"{lark.literal(key + '=')} ({bare_values.json_or_python(alone, schema)}{quoted})"

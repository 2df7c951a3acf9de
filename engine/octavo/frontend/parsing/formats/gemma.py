"""Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,count:2}<tool_call|>`.

Arguments are JSON but for bare keys, and strings that stand unescaped between two tokens.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from octavo.constraints import lark
from octavo.frontend.chat.call_formats import to_json
from octavo.frontend.parsing import bare_values
from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.formats.base import MAX_MEMBERS, ToolFormat, bare_name, member_rules
from octavo.frontend.parsing.json_reading import read_value
from octavo.frontend.parsing.nested_reading import read_nested
from octavo.frontend.parsing.scanner import Reading, Scanner, Sink, discard
from octavo.frontend.parsing.think_tags import ThinkTags
from octavo.frontend.parsing.tools import Tool

_START, _END, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_NAME = re.compile(r"[^\s{<]*")
_KEY = re.compile(r'[^\s:,{}\[\]<"]*')
_BARE_KEY = re.compile(r"[^:{}<]*")
_BARE_VALUE = re.compile(r"[^,{}\[\]<]*")
_CLOSERS = {"{": "}", "[": "]"}

THOUGHT = ThinkTags("<|channel>", "<channel|>", label="thought", interruptions=(_START,))


class Gemma4(ToolFormat):
    """Reads plain JSON too, which is forced wherever a bare string could not honour the schema."""

    markers = (_START, _END, _QUOTE)
    stop_markers = ("<turn|>", "<|tool_response>")

    def read(self, reader: CallReader) -> Reading[None]:
        return reader.read_content_and_calls(_START, _read_call)

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        names = [f"tool_{index}" for index in range(len(tools))]
        rules = [
            "start: call+" if parallel else "start: call",
            f"call: {self.markup(_START + 'call:')} ({' | '.join(names)}) {self.markup(_END)}",
            self.bare_string_rule(_QUOTE),
        ]
        for rule, tool in zip(names, tools, strict=True):
            rules += self._tool_rules(rule, tool)
        return "\n".join(rules)

    def _tool_rules(self, rule: str, tool: Tool) -> Iterator[str]:
        head = f"{rule}: {lark.literal(bare_name(tool, _NAME))}"
        parameters = tool.listed_parameters or {}
        keys = sorted(parameters, key=str.lower)  # as the template shows them
        are_bare = len(keys) <= MAX_MEMBERS and all(key and _KEY.fullmatch(key) for key in keys)
        values = [self._value(tool, key, parameters[key]) for key in keys] if are_bare else []
        if not values or not all(values):
            yield f"{head} {lark.json_value(tool.arguments_schema)}"
            return
        members = {k: f"{lark.literal(k + ':')} {v}" for k, v in zip(keys, values, strict=True)}
        arguments, rules = member_rules(rule, tool, members, ",")
        yield f'{head} "{{" {arguments} "}}"'
        yield from rules

    def _value(self, tool: Tool, key: str, schema: Any) -> str | None:
        quote = self.markup(_QUOTE)
        if bare_values.is_any_string(schema):
            return f"({quote} bare_string" + (' | "null")' if "null" in tool.types_of(key) else ")")
        if words := bare_values.string_choices(schema, _QUOTE):
            return f"{quote} {words} {quote}"
        alone = tool.standalone(key, schema)
        return None if alone is None else lark.json_value(alone)


def _read_call(reader: CallReader) -> Reading[None]:
    scanner, answer = reader.scanner, reader.answer
    yield from scanner.accept_after_space("call")
    if not (yield from scanner.accept(":")):
        return
    name = yield from scanner.span(_NAME)
    if name and (yield from scanner.peek_after_space()) == "{":
        reader.start_call(name)
        answer.end_call((yield from read_nested(scanner, answer.arguments, _CLOSERS, _read_scalar)))
        yield from scanner.until((_END, _START), discard)
        yield from scanner.accept(_END)


def _read_scalar(scanner: Scanner, sink: Sink, is_key: bool) -> Reading[bool]:
    if (yield from scanner.accept(_QUOTE)):
        return (yield from bare_values.read_bare_string(scanner, _QUOTE, sink))
    if (yield from scanner.sees('"')):
        return (yield from read_value(scanner, sink))
    if text := (yield from scanner.span(_BARE_KEY if is_key else _BARE_VALUE)).strip():
        sink(to_json(text) if is_key else bare_values.nearest_json(text))
    return bool(text)

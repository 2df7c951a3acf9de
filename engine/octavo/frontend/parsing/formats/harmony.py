"""gpt-oss's Harmony: an answer is a run of messages, each with a channel and perhaps a recipient.

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...<|return|>
"""

import re
from collections.abc import Sequence

from octavo.constraints import lark
from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.formats.base import ToolFormat, bare_name
from octavo.frontend.parsing.scanner import Reading, Scanner, discard
from octavo.frontend.parsing.think_tags import ThinkTags
from octavo.frontend.parsing.tools import Tool

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END, _CALL, _RETURN = "<|end|>", "<|call|>", "<|return|>"
_ENDS = (_END, _CALL, _RETURN)
_BOUNDS = (*_ENDS, _START)
_ASSISTANT = _START + "assistant"
_FINAL = f"{_ASSISTANT}{_CHANNEL}final{_MESSAGE}"
_FUNCTIONS = "functions."
_WORD = re.compile(r"[^\s<]*")

ANALYSIS = ThinkTags(f"{_CHANNEL}analysis{_MESSAGE}", _END, follows=_ASSISTANT)


class Harmony(ToolFormat):
    """Grammars begin where `ANALYSIS` ends."""

    markers = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS)
    stop_markers = (_CALL, _RETURN)
    frames_content = True

    def read(self, reader: CallReader) -> Reading[None]:
        scanner, answer = reader.scanner, reader.answer
        separator = ""
        while (yield from scanner.peek()):
            channel, recipient = yield from _read_header(reader)
            name = recipient.removeprefix(_FUNCTIONS)
            if reader.tools and name and (name != recipient or name in reader.tools):
                reader.start_call(name)
                yield from reader.read_json_arguments()
                yield from scanner.until(_BOUNDS, discard)
            elif channel == "analysis":
                answer.reasoning("\n" if answer.has_reasoning else "")
                yield from scanner.until(_BOUNDS, answer.reasoning)
                answer.end_reasoning()
            elif (yield from scanner.peek()):
                answer.content(separator)
                yield from scanner.until(_BOUNDS, answer.content)
                separator = "\n"
            yield from scanner.accept_any(_ENDS)

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        # Always one call: the model's turn ends with it.
        opening = self.markup(f"{_ASSISTANT}{_CHANNEL}commentary to={_FUNCTIONS}")
        calls = " | ".join(
            f"{self.markup(f'{bare_name(tool, _WORD)} {_CONSTRAIN}json{_MESSAGE}')} "
            + lark.json_value(tool.arguments_schema)
            for tool in tools
        )
        return f"start: {opening} ({calls})"

    def content_grammar(self, grammar: str, prompt: str) -> str:
        if not prompt.endswith((ANALYSIS.start, *_ENDS)):
            return grammar  # the prompt has begun the final message
        return f"start: {self.markup(_FINAL)} {lark.nested(grammar)}"


def _read_header(reader: CallReader) -> Reading[tuple[str, str]]:
    """The channel and the recipient, in either order. Text without a header is on no channel."""
    scanner = reader.scanner
    fields = {}
    if (yield from scanner.accept(_START)):
        fields[_START] = yield from scanner.span(_WORD)
    scanner.start_recording()
    while field := (yield from _read_field(scanner)):
        fields[field] = yield from scanner.span(_WORD)
    skipped = scanner.stop_recording()
    if not fields:
        reader.answer.content(skipped)
        return "", ""
    scanner.drop_cut_off(_CHANNEL, "to=", _CONSTRAIN, "json", _MESSAGE)
    if "to=" in fields or (yield from scanner.sees("json" + _MESSAGE)):
        yield from scanner.until(_MESSAGE, discard)  # the type of the body
    has_body = yield from scanner.accept(_MESSAGE)
    return fields.get(_CHANNEL, ""), fields.get("to=", "") if has_body else ""


def _read_field(scanner: Scanner) -> Reading[str]:
    for field in (_CHANNEL, "to=", _CONSTRAIN):
        if (yield from scanner.accept_after_space(field)):
            return field
    return ""

"""The one parser: an optional think block, then content with tool calls among it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from octavo_server.parsing.answer import Answer
from octavo_server.parsing.call_reader import CallReader
from octavo_server.parsing.events import Content, Event
from octavo_server.parsing.formats.base import ToolFormat
from octavo_server.parsing.scanner import Reading, Scanner
from octavo_server.parsing.tools import Tool

_LINE_BREAKS = re.compile(r"\n*")


@dataclass(frozen=True)
class ThinkTags:
    start: str
    end: str


class AnswerParser:
    """Parses one answer. Made by `ChatFormat.parser`."""

    def __init__(
        self,
        *,
        think_tags: ThinkTags | None,
        is_thinking: bool,
        tool_format: ToolFormat,
        tools: Sequence[Tool],
        parallel: bool,
        needs_special_tokens: bool,
    ) -> None:
        self.needs_special_tokens = needs_special_tokens
        self._is_past_markup = False
        self._scanner = Scanner()
        self._answer = Answer(parallel)
        reader = CallReader(self._scanner, self._answer, {tool.name: tool for tool in tools})
        self._reading = self._read(think_tags, is_thinking, tool_format, reader)

    @property
    def num_calls(self) -> int:
        return self._answer.num_calls

    @property
    def is_cut_short(self) -> bool:
        """After `finish`: whether a call was started whose arguments are not whole."""
        return self._answer.is_cut_short

    def feed(self, text: str) -> list[Event]:
        if self._is_past_markup:
            return [Content(text)] if text else []
        self._scanner.feed(text)
        next(self._reading, None)
        return self._answer.take_events()

    def finish(self) -> list[Event]:
        """Gives up whatever was held back in case it became markup."""
        self._scanner.end()
        return self.feed("")

    def _read(
        self, tags: ThinkTags | None, is_thinking: bool, tool_format: ToolFormat, reader: CallReader
    ) -> Reading[None]:
        if tags:
            yield from self._read_thinking(tags, is_thinking, has_tools=bool(reader.tools))
        if reader.tools:
            yield from tool_format.read(reader)
            self._answer.end_content()
        else:
            self._answer.content(self._scanner.take_rest())
            self._is_past_markup = True

    def _read_thinking(self, tags: ThinkTags, is_open: bool, has_tools: bool) -> Reading[None]:
        scanner, answer = self._scanner, self._answer
        scanner.start_recording()
        yield from scanner.span(_LINE_BREAKS)
        is_open |= yield from scanner.accept(tags.start)
        skipped = scanner.stop_recording()
        if not is_open:
            (answer.content_between_calls if has_tools else answer.content)(skipped)
            return
        yield from scanner.span(_LINE_BREAKS)
        yield from scanner.until(tags.end, answer.reasoning)
        answer.end_reasoning()
        yield from scanner.accept(tags.end)
        yield from scanner.span(_LINE_BREAKS)

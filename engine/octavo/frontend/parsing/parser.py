"""The one parser: an optional think block, then content with tool calls among it."""

from collections.abc import Callable, Mapping

from octavo.frontend.parsing.call_reader import CallReader
from octavo.frontend.parsing.events import Content, Event
from octavo.frontend.parsing.parsed_answer import ParsedAnswer
from octavo.frontend.parsing.scanner import Reading, Scanner
from octavo.frontend.parsing.special_tokens import SpecialTokenFilter
from octavo.frontend.parsing.think_tags import ThinkTags
from octavo.frontend.parsing.tools import Tool

ReadAnswer = Callable[[CallReader], Reading[None]]  # reads to the end of the text


class AnswerParser:
    """Parses one answer. Made by `ChatFormat.parser_factory`."""

    def __init__(
        self,
        *,
        think_tags: ThinkTags | None,
        is_thinking: bool,
        read: ReadAnswer | None,
        tools: Mapping[str, Tool],
        parallel: bool,
        special_markers: Mapping[str, int],
    ) -> None:
        self.special_token_ids = frozenset(special_markers.values())  # to keep when detokenizing
        self._filter = SpecialTokenFilter(tuple(special_markers)) if special_markers else None
        self._is_past_markup = False
        self._scanner = Scanner()
        self._answer = ParsedAnswer(parallel)
        reader = CallReader(self._scanner, self._answer, tools)
        self._reading = self._read(think_tags, is_thinking, read, reader)

    @property
    def num_calls(self) -> int:
        return self._answer.num_calls

    @property
    def is_cut_short(self) -> bool:
        """After `finish`: whether a call was started whose arguments are not whole."""
        return self._answer.is_cut_short

    def feed(self, text: str) -> list[Event]:
        events: list[Event]
        if self._is_past_markup:
            events = [Content(text)] if text else []
        else:
            self._scanner.feed(text)
            next(self._reading, None)
            events = self._answer.take_events()
        return self._filter.feed(events) if self._filter else events

    def finish(self) -> list[Event]:
        """Gives up whatever was held back in case it became markup."""
        self._scanner.end()
        return self.feed("") + (self._filter.flush() if self._filter else [])

    def _read(
        self,
        tags: ThinkTags | None,
        is_thinking: bool,
        read: ReadAnswer | None,
        reader: CallReader,
    ) -> Reading[None]:
        if tags:
            yield from tags.read(reader, is_thinking)
        if read:
            yield from read(reader)
            self._answer.end_content()
        else:
            self._answer.content(self._scanner.take_rest())
            self._is_past_markup = True

"""Keeps special tokens out of content and reasoning, where a format found no use for them."""

from octavo.frontend.parsing.events import Content, Event, Reasoning
from octavo.frontend.parsing.scanner import any_of, unfinished_length


class SpecialTokenFilter:
    def __init__(self, markers: tuple[str, ...]) -> None:
        self._markers = markers
        self._pattern = any_of(markers)
        self._kind: type[Content | Reasoning] = Content
        self._held = ""  # what may yet become a marker

    def feed(self, events: list[Event]) -> list[Event]:
        kept: list[Event] = []
        for event in events:
            if type(event) is not self._kind:
                kept += self.flush()
            if isinstance(event, Content | Reasoning):
                self._kind = type(event)
                *pieces, last = self._pattern.split(self._held + event.text)
                cut = len(last) - unfinished_length(last, self._markers)
                self._held = last[cut:]
                if text := "".join(pieces) + last[:cut]:
                    kept.append(self._kind(text))
            else:
                kept.append(event)
        return kept

    def flush(self) -> list[Event]:
        held, self._held = self._held, ""
        return [self._kind(held)] if held else []

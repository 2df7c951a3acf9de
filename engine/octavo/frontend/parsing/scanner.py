"""Reads text that is still arriving as though it were all there.

Each method is a generator that yields when it needs more text, so a format is written as a plain
recursive descent and cannot depend on where the text was split. Only an unfinished marker is ever
looked at twice, which keeps the time linear.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._has_ended = False
        self._recording: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def end(self) -> None:
        self._has_ended = True

    @property
    def is_recording(self) -> bool:
        return self._recording is not None

    def start_recording(self) -> None:
        self._recording = []

    def stop_recording(self) -> str:
        """What was taken since `start_recording`."""
        taken, self._recording = self._recording, None
        return "".join(taken or ())

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self._has_ended:
            yield
        return self._text[self._position : self._position + 1]

    def sees(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next."""
        while True:
            ahead = self._text[self._position : self._position + len(literal)]
            if ahead == literal or self._has_ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def accept(self, literal: str) -> Reading[bool]:
        """Takes `literal` if it comes next."""
        if found := (yield from self.sees(literal)):
            self.take(len(literal))
        return found

    def accept_after_space(self, literal: str) -> Reading[bool]:
        yield from self.span(SPACE)
        return (yield from self.accept(literal))

    def peek_after_space(self) -> Reading[str]:
        yield from self.span(SPACE)
        return (yield from self.peek())

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes a run of `characters`, which is a starred character class."""
        pieces: list[str] = []
        yield from self.stream(characters, pieces.append)
        return "".join(pieces)

    def stream(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Like `span`, but passes the run on as it arrives."""
        while True:
            run = characters.match(self._text, self._position)
            assert run is not None
            sink(self.take(run.end() - self._position))
            if self._position < len(self._text) or self._has_ended:
                return
            yield

    def accept_any(self, literals: tuple[str, ...]) -> Reading[bool]:
        for literal in literals:
            if (yield from self.accept(literal)):
                return True
        return False

    def until(self, marker: str | tuple[str, ...], sink: Sink) -> Reading[bool]:
        """Passes text on up to a `marker`, which is not taken. False if the text ends first."""
        markers = (marker,) if isinstance(marker, str) else marker
        pattern = any_of(markers)
        while not (found := pattern.search(self._text, self._position)):
            rest = self._text[self._position :]
            sink(
                self.take(len(rest) - (0 if self._has_ended else unfinished_length(rest, markers)))
            )
            if self._has_ended:
                return False
            yield
        sink(self.take(found.start() - self._position))
        return True

    def take_rest(self) -> str:
        """All that has arrived."""
        return self.take(len(self._text) - self._position)

    def drop_cut_off(self, *markers: str) -> None:
        """Discards what is left, if the text has ended part of the way through a marker."""
        rest = self._text[self._position :] if self._has_ended else None
        if rest and any(marker.startswith(rest) for marker in markers):
            self.take_rest()

    def take(self, length: int) -> str:
        taken = self._text[self._position : self._position + length]
        self._position += len(taken)
        if self._recording is not None:
            self._recording.append(taken)
        return taken


def discard(text: str) -> None:
    """The sink for text that is of no use."""


@cache
def any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


def unfinished_length(text: str, markers: tuple[str, ...]) -> int:
    """The length of the longest beginning of a marker that `text` ends with."""
    longest = 0
    for marker in markers:
        start = max(0, len(text) - len(marker) + 1)
        while (start := text.find(marker[0], start)) >= 0 and not marker.startswith(text[start:]):
            start += 1
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest

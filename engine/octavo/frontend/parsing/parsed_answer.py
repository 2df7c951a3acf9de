"""Collects the events of one answer, leaving out the whitespace that only frames its markup."""

import secrets
import string

from octavo.frontend.parsing.events import Arguments, CallStart, Content, Event, Reasoning

# Mistral's templates take back only ids of nine letters and digits, and the others take any.
_ID_LENGTH = 9
_ID_ALPHABET = string.ascii_letters + string.digits


class ParsedAnswer:
    def __init__(self, parallel: bool) -> None:
        self.num_calls = 0
        self.is_cut_short = False
        self.has_reasoning = False
        self._parallel = parallel
        self._is_dropping_call = False
        self._pieces: list[tuple[type[Reasoning | Content | Arguments], list[str]] | CallStart] = []
        self._num_calls_reported = 0
        self._held_space: list[str] = []
        self._has_content = False

    def take_events(self) -> list[Event]:
        events: list[Event] = []
        for piece in self._pieces:
            if isinstance(piece, CallStart):
                events.append(piece)
                self._num_calls_reported += 1
            elif issubclass(kind := piece[0], Arguments):
                events.append(kind(self._num_calls_reported - 1, "".join(piece[1])))
            else:
                events.append(kind("".join(piece[1])))
        self._pieces.clear()
        return events

    def reasoning(self, text: str) -> None:
        """Line breaks at the end are held, since they may only lead up to the end marker."""
        body = text.rstrip("\n")
        self.has_reasoning |= bool(body)
        self._add_holding_space(Reasoning, text, body)

    def end_reasoning(self) -> None:
        self._held_space.clear()

    def content(self, text: str) -> None:
        self._add(Content, text)

    def content_between_calls(self, text: str) -> None:
        """Whitespace at the end is held, since it may only lead up to a call."""
        if self.num_calls and not self._has_content:
            text = text.lstrip()
        self._has_content |= bool(text.strip())
        self._add_holding_space(Content, text, text.rstrip())

    def end_content(self) -> None:
        if not self.num_calls:
            self._add(Content, "".join(self._held_space))

    def start_call(self, name: str) -> None:
        self._held_space.clear()
        self._is_dropping_call = self.num_calls > 0 and not self._parallel
        if not self._is_dropping_call:
            call_id = "".join(secrets.choice(_ID_ALPHABET) for _ in range(_ID_LENGTH))
            self._pieces.append(CallStart(self.num_calls, call_id, name))
            self.num_calls += 1

    def arguments(self, text: str) -> None:
        if not self._is_dropping_call:
            self._add(Arguments, text)

    def end_call(self, is_whole: bool) -> None:
        self.is_cut_short |= not is_whole and not self._is_dropping_call

    def _add_holding_space(self, kind: type[Reasoning | Content], text: str, body: str) -> None:
        if body:
            self._add(kind, "".join(self._held_space) + body)
            self._held_space.clear()
        self._held_space.append(text[len(body) :])

    def _add(self, kind: type[Reasoning | Content | Arguments], text: str) -> None:
        if not text:
            return
        if self._pieces and isinstance(last := self._pieces[-1], tuple) and last[0] is kind:
            last[1].append(text)
        else:
            self._pieces.append((kind, [text]))

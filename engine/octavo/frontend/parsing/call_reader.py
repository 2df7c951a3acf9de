"""The reading that formats have in common: content up to a marker, and calls written as JSON."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from octavo.frontend.parsing.json_reading import read_string, read_value, skip_value
from octavo.frontend.parsing.parsed_answer import ParsedAnswer
from octavo.frontend.parsing.scanner import SPACE, Reading, Scanner
from octavo.frontend.parsing.tools import Tool

_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass
class CallReader:
    """Text is recorded from a call's first marker, to become content if no call comes of it."""

    scanner: Scanner
    answer: ParsedAnswer
    tools: Mapping[str, Tool]

    def read_content_and_calls(
        self, marker: str | tuple[str, ...], read_calls: Callable[["CallReader"], Reading[None]]
    ) -> Reading[None]:
        """Reads to the end of the text. `read_calls` takes over after each `marker`."""
        markers = (marker,) if isinstance(marker, str) else marker
        while (yield from self.scanner.until(markers, self.answer.content_between_calls)):
            self.scanner.start_recording()
            yield from self.scanner.accept_any(markers)
            yield from read_calls(self)
            self.give_back()

    def read_unmarked_calls(self, read_calls: Callable[..., Reading[None]]) -> Reading[None]:
        """For calls that may open an answer with no marker. `read_calls` takes `is_marked`."""
        yield from self.scanner.stream(SPACE, self.answer.content_between_calls)
        self.scanner.start_recording()
        yield from read_calls(self, is_marked=False)
        self.give_back()

    def start_call(self, name: str) -> None:
        self.scanner.stop_recording()
        self.answer.start_call(name)

    def give_back(self) -> None:
        self.answer.content_between_calls(self.scanner.stop_recording())

    def read_json_call(self, is_marked: bool = True) -> Reading[bool]:
        """Reads `{"name": ..., "arguments": ...}`, keys in any order. False if it is no call.

        Without a marker before it, only a known tool's name with arguments tells a call from data.
        """
        scanner = self.scanner
        if not (yield from scanner.accept_after_space("{")):
            return False
        name: str | None = None
        early_arguments: list[str] = []
        while (key := (yield from self._read_key())) is not None:
            if key == "name":
                name = yield from read_string(scanner)
                if not name or not (is_marked or name in self.tools):
                    return False
                if early_arguments:
                    break
            elif key in _ARGUMENT_KEYS and name:
                self.start_call(name)
                yield from self.read_json_arguments()
                yield from self._skip_other_members()
                return True
            elif key in _ARGUMENT_KEYS and not early_arguments:
                if not (yield from _read_arguments(scanner, early_arguments.append)):
                    return False
            elif not (is_marked or key == "type") or not (yield from skip_value(scanner)):
                return False
        if not name or not (early_arguments or (is_marked and (yield from scanner.sees("}")))):
            return False
        self.start_call(name)
        self.answer.arguments("".join(early_arguments) or "{}")
        yield from self._skip_other_members()
        return True

    def read_json_calls(self, is_marked: bool = True) -> Reading[bool]:
        """Reads a list of calls from its `[`. False if something else comes before its end."""
        scanner = self.scanner
        scanner.take(1)
        if not is_marked and (yield from scanner.peek_after_space()) != "{":
            return False
        while not (yield from scanner.accept_after_space("]")):
            if not (yield from self.read_json_call(is_marked)):
                return False
            if not (yield from scanner.accept_after_space(",")):
                yield from scanner.accept("]")
                break
            scanner.start_recording()
        scanner.stop_recording()
        return True

    def read_json_arguments(self) -> Reading[None]:
        self.answer.end_call((yield from _read_arguments(self.scanner, self.answer.arguments)))

    def _read_key(self) -> Reading[str | None]:
        yield from self.scanner.accept_after_space(",")
        key = yield from read_string(self.scanner)
        return key if (yield from self.scanner.accept_after_space(":")) else None

    def _skip_other_members(self) -> Reading[None]:
        while (yield from self.scanner.accept_after_space(",")):
            if (yield from self._read_key()) is not None:
                yield from skip_value(self.scanner)
        yield from self.scanner.accept("}")


def _read_arguments(scanner: Scanner, sink: Callable[[str], None]) -> Reading[bool]:
    """Models sometimes write the object as a string, or null for no arguments."""
    if (yield from scanner.peek_after_space()) == '"':
        if (text := (yield from read_string(scanner))) is not None:
            sink(text or "{}")
        return text is not None
    if (yield from scanner.accept("null")):
        sink("{}")
        return True
    return (yield from read_value(scanner, sink))

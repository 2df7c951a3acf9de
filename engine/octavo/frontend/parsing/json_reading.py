"""Finds where a JSON value ends while it streams. What lies inside is passed on unchanged."""

import json
import re

from octavo.frontend.parsing.scanner import Reading, Scanner, Sink, discard

_STRING_BODY = re.compile(r'[^"\\]*')
_SCALAR = re.compile(r"[\w.+-]*")
# Stops at "<" too, so that a value with a bracket missing does not swallow the closing tag.
_BETWEEN_BRACKETS = re.compile(r'[^"{}\[\]<]*')


def read_value(scanner: Scanner, sink: Sink) -> Reading[bool]:
    """False if no value starts here or it is not closed."""
    first = yield from scanner.peek_after_space()
    if first == '"':
        return (yield from _read_quoted(scanner, sink))
    if first not in ("{", "["):
        sink(scalar := (yield from scanner.span(_SCALAR)))
        return bool(scalar)
    depth = 0
    while (character := (yield from scanner.peek())) not in ("", "<"):
        if character == '"':
            yield from _read_quoted(scanner, sink)
        else:
            sink(scanner.take(1))
            depth += 1 if character in "{[" else -1
            if depth == 0:
                return True
        yield from scanner.stream(_BETWEEN_BRACKETS, sink)
    return False


def skip_value(scanner: Scanner) -> Reading[bool]:
    return read_value(scanner, discard)


def read_string(scanner: Scanner) -> Reading[str | None]:
    """The string that comes next, decoded; None if there is none."""
    if (yield from scanner.peek_after_space()) != '"':
        return None
    pieces: list[str] = []
    yield from _read_quoted(scanner, pieces.append)
    try:
        text: str = json.loads("".join(pieces), strict=False)
        text.encode()  # an unpaired surrogate could not be sent to the client
    except ValueError:
        return None
    return text


def _read_quoted(scanner: Scanner, sink: Sink) -> Reading[bool]:
    sink(scanner.take(1))
    while True:
        yield from scanner.stream(_STRING_BODY, sink)
        sink(character := scanner.take(1))
        if character != "\\":
            return character == '"'
        yield from scanner.peek()
        sink(scanner.take(1))

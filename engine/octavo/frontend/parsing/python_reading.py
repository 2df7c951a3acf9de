"""Turns a Python literal into JSON while it streams. Whatever is JSON already means the same."""

import ast
import re
import sys
import unicodedata
from contextlib import suppress

from octavo.frontend.chat.call_formats import to_json
from octavo.frontend.parsing.bare_values import nearest_json
from octavo.frontend.parsing.nested_reading import read_nested
from octavo.frontend.parsing.scanner import Reading, Scanner, Sink

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_QUOTES = ('"""', "'''", '"', "'")
_SCALAR = re.compile(r"[\w.+-]*")
_CHARACTER_NAME = re.compile(r"[\w -]*")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def read_literal(scanner: Scanner, sink: Sink) -> Reading[bool]:
    """False if none starts here or it is not closed."""
    return read_nested(scanner, sink, _CLOSERS, _read_scalar)


def _read_scalar(scanner: Scanner, sink: Sink, is_key: bool) -> Reading[bool]:
    for quote in _QUOTES:
        if (yield from scanner.accept(quote)):
            return (yield from _read_string(scanner, quote, sink))
    if text := (yield from scanner.span(_SCALAR)):
        sink(to_json(text) if is_key else nearest_json(text))
    return bool(text)


def _read_string(scanner: Scanner, quote: str, sink: Sink) -> Reading[bool]:
    sink('"')
    while (yield from scanner.until((quote, "\\"), lambda text: sink(to_json(text)[1:-1]))):
        if not (yield from scanner.accept(quote)):
            scanner.take(1)
            meaning = yield from _read_escape(scanner)
        elif (yield from scanner.peek()).strip() in ",:)]}":
            sink('"')
            return True
        else:
            meaning = quote  # some templates escape no quotes, and their models answer in kind
        # Half a surrogate pair stays escaped: as a character, it could not be sent to the client.
        sink(to_json(meaning)[1:-1].encode(errors="backslashreplace").decode())
    return False


def _read_escape(scanner: Scanner) -> Reading[str]:
    """What the text after a backslash stands for. One that means nothing stays as it is."""
    kind = yield from scanner.peek()
    if digits := (yield from _read_digits(scanner, "01234567", 3)):
        return chr(int(digits, 8))
    scanner.take(1)
    if kind in _HEX_DIGITS:
        digits = yield from _read_digits(scanner, "0123456789abcdefABCDEF", _HEX_DIGITS[kind])
        if len(digits) == _HEX_DIGITS[kind] and int(digits, 16) <= sys.maxunicode:
            return chr(int(digits, 16))
        return f"\\{kind}{digits}"
    if kind == "N" and (yield from scanner.accept("{")):
        name = yield from scanner.span(_CHARACTER_NAME)
        closer = "}" if (yield from scanner.accept("}")) else ""
        with suppress(KeyError):
            return unicodedata.lookup(name)
        return f"\\N{{{name}{closer}"
    if kind and kind in "\n\\'\"abfnrtv":
        return ast.literal_eval(f"'\\{kind}'")
    return kind if kind == "/" else f"\\{kind}"  # JSON may escape a slash


def _read_digits(scanner: Scanner, alphabet: str, most: int) -> Reading[str]:
    digits = ""
    while len(digits) < most and (digit := (yield from scanner.peek())) and digit in alphabet:
        digits += scanner.take(1)
    return digits

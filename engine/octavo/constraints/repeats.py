"""Keeps a model from writing an item twice in a JSON array of unique strings or numbers.

No grammar can, and small models repeat themselves often. This bans the token that would complete
a repeat. What slips past it, for instance inside one long token, fails the final check.
"""

import re
from bisect import bisect_left
from collections import deque
from copy import copy
from typing import TYPE_CHECKING

from octavo.schemas.containers import SET_CAPTURE

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_ITEM = re.compile(rb', ?("(?:[^"\\]|\\.)*+"|[^",\]\s]++)([,\]])')
_MAX_REMEMBERED = 256  # each item is looked at in every step


class ClosingTokens:
    """The tokens that can end an item, sorted by their bytes."""

    def __init__(self, tokenizer: "LLTokenizer") -> None:
        self.tokenizer = tokenizer
        spelled = ((tokenizer.decode_bytes([t]), t) for t in range(tokenizer.vocab_size))
        self._entries = sorted(each for each in spelled if re.search(rb'[",\]]', each[0]))

    def starting_with(self, text: bytes) -> list[int]:
        first = bisect_left(self._entries, (text,))
        last = bisect_left(self._entries, (text + b"\xff",), first)
        return [token for _, token in self._entries[first:last]]


class Repeats:
    """Follows one sequence."""

    def __init__(self, tokens: ClosingTokens) -> None:
        self._tokens = tokens
        self._text = bytearray()
        self._num_bytes_read = 0
        self._items: deque[bytes] = deque(maxlen=_MAX_REMEMBERED)  # empty outside such an array
        self._comma = 0  # the place in `_text` of the comma after the last of them

    def fork(self) -> "Repeats":
        forked = copy(self)
        forked._text, forked._items = self._text.copy(), self._items.copy()
        return forked

    def advance(self, token: int) -> None:
        self._text += self._tokens.tokenizer.decode_bytes([token])

    def banned_tokens(self) -> list[int]:
        if not self._items:
            return []
        written = bytes(self._text[self._comma + 1 :])
        endings = [
            space + item + end
            for item in self._items
            for space in (b"", b" ")
            if (space + item).startswith(written)
            for end in ((b"",) if item.endswith(b'"') else (b",", b"]"))
        ]
        rests = filter(None, (ending[len(written) :] for ending in endings))
        return [token for rest in rests for token in self._tokens.starting_with(rest)]

    def read(self, matcher: "LLMatcher") -> None:
        """Call this once the matcher has consumed the token too."""
        start, self._num_bytes_read = self._num_bytes_read, len(self._text)
        if not re.search(rb"[,\]]", self._text[start:]):
            return
        # The grammar captures each item of such an array, and then its closing bracket.
        latest = matcher.get_capture(SET_CAPTURE)
        if latest in (None, b"]"):
            self._items.clear()
        elif latest and not self._items:
            opening = b"[" + latest + b","
            if (place := self._text.find(opening, max(0, start + 1 - len(opening)))) >= 0:
                self._items.append(latest)
                self._comma = place + len(opening) - 1
        while self._items and (found := _ITEM.match(self._text, self._comma)):
            self._items.append(bytes(found[1]))
            self._comma = found.start(2)
            if found[2] == b"]":
                self._items.clear()

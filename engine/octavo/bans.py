"""The tokens that a model's generation config forbids, given all that a sequence holds so far."""

from collections.abc import Mapping, Sequence
from copy import copy

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

FORBIDDING_BIAS = -1e9  # finite, so that penalties and temperature leave it a number


def forbidden_by(logit_bias: Mapping[int, float] | None) -> list[int]:
    """A mask must ban these too, since their bias alone would let them win if no other is left."""
    return [token for token, bias in (logit_bias or {}).items() if bias < FORBIDDING_BIAS / 2]


class Bans(Struct, frozen=True, omit_defaults=True):
    """As in transformers, the prompt counts as part of the sequence."""

    always: bytes = b""  # a bitmask over the vocabulary, or empty
    at_start: tuple[int, ...] = ()  # not as an answer's first token
    sequences: tuple[tuple[int, ...], ...] = ()  # the last token may not follow the others
    ngram_size: int = 0  # no run of so many tokens may come twice
    min_length: int = 0  # a shorter sequence may not take any of `end_tokens`
    end_tokens: tuple[int, ...] = ()


class BanTracker:
    """Follows one sequence."""

    def __init__(self, bans: Bans, prompt: Sequence[int]) -> None:
        self._bans, self._prompt = bans, prompt
        self._answer: list[int] = []
        self._context_length = max(map(len, bans.sequences), default=1) - 1

    @property
    def is_active(self) -> bool:
        """Once False it stays so."""
        bans = self._bans
        is_lasting = bool(bans.always or bans.sequences or bans.ngram_size)
        return is_lasting or not self._answer or self._length < bans.min_length

    def fork(self) -> "BanTracker":
        forked = copy(self)
        forked._answer = self._answer.copy()
        return forked

    def advance(self, token: int) -> None:
        self._answer.append(token)

    def narrow(self, mask: NDArray[np.uint32]) -> None:
        """Clears the bits of the tokens that may not come next."""
        bans = self._bans
        if bans.always:
            mask &= ~np.frombuffer(bans.always, np.uint32)
        banned = self._sequence_endings() + self._ngram_endings()
        if not self._answer:
            banned += bans.at_start
        if self._length < bans.min_length:
            banned += bans.end_tokens
        tokens = np.array(banned, np.uint32)
        np.bitwise_and.at(mask, tokens >> 5, ~(np.uint32(1) << (tokens & 31)))

    @property
    def _length(self) -> int:
        return len(self._prompt) + len(self._answer)

    def _sequence_endings(self) -> list[int]:
        count = self._context_length
        recent = (*self._prompt[-count:], *self._answer[-count:]) if count else ()
        return [
            each[-1]
            for each in self._bans.sequences
            if each[-2] == recent[-1] and each[:-1] == recent[1 - len(each) :]
        ]

    def _ngram_endings(self) -> list[int]:
        size = self._bans.ngram_size
        if not 0 < size <= self._length:
            return []
        tokens = np.concatenate([self._prompt, np.array(self._answer, np.uint32)])
        # These places end an n-gram. Keep those that the latest tokens lead up to.
        places = np.arange(size - 1, len(tokens))
        for back in range(1, size):
            places = places[tokens[places - back] == tokens[-back]]
        return list(tokens[places])

"""The part of a request's rules that is costly to prepare and the same for all its sequences."""

from octavo.constraints.bad_words import BadWords
from octavo.constraints.bitmask import Mask, mask_of


class TokenSets:
    def __init__(
        self,
        stop_tokens: frozenset[int],
        allowed_tokens: list[int] | None,
        bad_words: list[list[int]] | None,
        vocab_size: int,
    ) -> None:
        self.vocab_size = vocab_size
        self.stop = frozenset(token for token in stop_tokens if token < vocab_size)
        self.allowed: Mask | None = None  # without the bad words of one token
        if allowed_tokens is not None:
            self.allowed = mask_of(allowed_tokens, vocab_size)
        if banned := [word[0] for word in bad_words or () if len(word) == 1]:
            others = ~mask_of(banned, vocab_size)
            self.allowed = others if self.allowed is None else self.allowed & others
        longer = [word for word in bad_words or () if len(word) > 1]
        self.bad_words = BadWords(longer) if longer else None

"""Sets of tokens as bits: bit t % 32 of word t // 32 stands for token t."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint32]


def num_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def mask_of(tokens: Iterable[int], vocab_size: int) -> Mask:
    bits = np.zeros(num_words(vocab_size) * 32, np.bool_)
    bits[np.fromiter(tokens, np.int64)] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


def allows_any(masks: Mask, tokens: Iterable[int]) -> list[bool]:
    """For each row of `masks`."""
    ids = np.fromiter(tokens, np.uint32)
    return list(map(any, (masks[:, ids >> 5] & (1 << (ids & 31))).tolist()))


def allow(mask: Mask, tokens: Iterable[int]) -> None:
    words = mask.data  # much quicker than numpy for a few words
    for token in tokens:
        words[token >> 5] |= 1 << (token & 31)


def ban(mask: Mask, tokens: Iterable[int]) -> None:
    words = mask.data
    for token in tokens:
        words[token >> 5] &= ~(1 << (token & 31))

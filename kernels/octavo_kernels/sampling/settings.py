"""The record that tells the sampler how to treat one row of logits."""

from __future__ import annotations

import numpy as np

from octavo_kernels.language import tl, triton

SETTINGS = np.dtype(
    [
        ("temperature", "f4"),  # 0 is greedy
        ("top_p", "f4"),  # above 0; 1 is off
        ("min_p", "f4"),  # 0 is off
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("repetition_penalty", "f4"),  # 1 is off
        ("seed", "i8"),
        ("top_k", "i4"),  # 0 is off
        ("position", "i4"),  # of the token being drawn
        ("row", "i4"),  # of `results` and `seen`
        ("mask_row", "i4"),  # -1 is no mask
    ]
)
NUM_WORDS = SETTINGS.itemsize // 4


def _word(name: str) -> tl.constexpr:
    assert SETTINGS.fields is not None
    return tl.constexpr(SETTINGS.fields[name][1] // 4)


WORDS = tl.constexpr(NUM_WORDS)
TEMPERATURE, TOP_P, MIN_P, TOP_K = map(_word, ("temperature", "top_p", "min_p", "top_k"))
PRESENCE, FREQUENCY = _word("presence_penalty"), _word("frequency_penalty")
REPETITION = _word("repetition_penalty")
SEED, POSITION, ROW, MASK_ROW = map(_word, ("seed", "position", "row", "mask_row"))

# An entry of `seen` is twice the times that a token was generated, plus one if in the prompt.
MAX_SEEN = 32766


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def has_penalties(record: tl.tensor) -> tl.tensor:
    return (
        (load_float(record + PRESENCE) != 0.0)
        | (load_float(record + FREQUENCY) != 0.0)
        | (load_float(record + REPETITION) != 1.0)
    )

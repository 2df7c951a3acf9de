"""The record that tells the sampler how to treat one row of logits."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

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
        ("req_index", "i4"),
        ("batch_index", "i4"),  # where in `StepTokens` the token lies whose logits these are
        ("drafts_before", "i4"),  # how many tokens up to that one, and with it, are drafts
        ("drafts_after", "i4"),  # how many drafts follow it
        ("mask_row", "i4"),  # -1 is no mask
    ]
)
NUM_WORDS = SETTINGS.itemsize // 4


class StepTokens(NamedTuple):
    """The tokens that a step computed, and their positions. Both are int32 [tokens]."""

    input_ids: Tensor
    positions: Tensor


def _word(name: str) -> tl.constexpr:
    assert SETTINGS.fields is not None
    return tl.constexpr(SETTINGS.fields[name][1] // 4)


WORDS = tl.constexpr(NUM_WORDS)
TEMPERATURE, TOP_P, MIN_P, TOP_K = map(_word, ("temperature", "top_p", "min_p", "top_k"))
PRESENCE, FREQUENCY = _word("presence_penalty"), _word("frequency_penalty")
REPETITION = _word("repetition_penalty")
SEED, REQ_INDEX, MASK_ROW = map(_word, ("seed", "req_index", "mask_row"))
BATCH_INDEX = _word("batch_index")
DRAFTS_BEFORE, DRAFTS_AFTER = _word("drafts_before"), _word("drafts_after")

# An entry of `seen` is twice the times that a token was generated, plus one if in the prompt.
MAX_SEEN = 32766


def has_penalties_twin(records: np.ndarray) -> np.ndarray:
    penalized: np.ndarray = (
        (records["presence_penalty"] != 0)
        | (records["frequency_penalty"] != 0)
        | (records["repetition_penalty"] != 1)
    )
    return penalized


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

"""Drawing a token from each row of logits."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from octavo_kernels.bench.cases.case import VOCAB, Call, Case, ints, randn
from octavo_kernels.sampling.sample import sample
from octavo_kernels.sampling.settings import SETTINGS, StepTokens

_MODES = {"greedy": (0, 1, 0), "top-p": (0.8, 0.95, 0), "top-k + top-p": (0.8, 0.95, 20)}


def cases() -> Iterator[Case]:
    for rows in (1, 256):
        for name, settings in _MODES.items():
            prepare = partial(_sample, rows, *settings)
            yield Case(f"{name} sampling, {rows} rows", prepare, 4 * rows * VOCAB)


def _sample(rows: int, temperature: float, top_p: float, top_k: int) -> Call:
    settings = np.zeros(rows, SETTINGS)
    settings["temperature"], settings["top_p"], settings["top_k"] = temperature, top_p, top_k
    settings["repetition_penalty"], settings["mask_row"] = 1, -1
    settings["req_index"] = settings["seed"] = np.arange(rows)
    logits = 3 * randn(rows, VOCAB, dtype=torch.float32)
    records = ints(settings.view(np.int32).reshape(rows, -1))
    seen, masks = torch.zeros_like(logits, dtype=torch.int16), records.new_zeros(1, VOCAB // 32)
    tokens = StepTokens(*records.new_zeros(2, 4))
    return partial(sample, logits, records, tokens, seen, masks, records.new_zeros(rows, 2))

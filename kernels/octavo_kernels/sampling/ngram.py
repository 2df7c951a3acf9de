"""Guesses a sequence's next tokens from what followed its last few tokens earlier."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.language import tl, triton

_TILE = 4096


def look_up_ngrams(
    history: Tensor, req_indexes: Tensor, lengths: Tensor, sizes: range, num_drafts: int
) -> Tensor:
    """Return [sequences, num_drafts]. Sequence i is `history[req_indexes[i], :lengths[i]]`.

    Everything is int32. The longest ending whose size is among `sizes` is looked for, and its
    latest earlier occurrence wins. If what followed it runs into the end, it is repeated. Without
    any occurrence, the last token is.
    """
    drafts = lengths.new_zeros(len(lengths), num_drafts)
    if (gpu := launching.gpu_of(history.device)) is None:
        for row, (req_index, length) in enumerate(zip(req_indexes, lengths, strict=True)):
            tokens = history[req_index, :length].numpy()
            drafts[row] = torch.from_numpy(np.resize(tokens[_twin(tokens, sizes) :], num_drafts))
        return drafts
    launching.launch(
        _ngram_kernel, gpu, (len(lengths),), history, req_indexes, lengths, drafts,
        WIDTH=history.size(1), SHORTEST=sizes[0], LONGEST=sizes[-1], DRAFTS=num_drafts, TILE=_TILE,
        num_warps=16, PDL=False, launch_pdl=False,
    )  # fmt: skip
    return drafts


def _twin(tokens: np.ndarray, sizes: range) -> int:
    """Where the drafts begin."""
    start, ends = len(tokens) - 1, np.arange(len(tokens))
    for size in range(1, min(sizes.stop, len(tokens))):
        ends = ends[ends >= size]
        ends = ends[tokens[ends - size] == tokens[-size]]
        if size in sizes and len(ends):
            start = ends[-1]
    return start


@triton.jit
def _ngram_kernel(
    history: tl.tensor, req_indexes: tl.tensor, lengths: tl.tensor, drafts: tl.tensor,
    WIDTH: tl.constexpr, SHORTEST: tl.constexpr, LONGEST: tl.constexpr, DRAFTS: tl.constexpr,
    TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    tokens = history + tl.load(req_indexes + tl.program_id(0)).to(tl.int64) * WIDTH
    length = tl.load(lengths + tl.program_id(0))
    best = tl.full((TILE,), -1, tl.int32)  # an occurrence's size times WIDTH, plus its end
    for first in range(0, length, TILE):
        ends = first + tl.arange(0, TILE)
        matches = ends < length
        for size in tl.static_range(1, LONGEST + 1):
            matches &= ends >= size
            wanted = tl.load(tokens + tl.maximum(length - size, 0))
            matches &= tl.load(tokens + ends - size, matches, -1) == wanted
            if size >= SHORTEST:
                best = tl.maximum(best, tl.where(matches, size * WIDTH + ends, -1))
    winner = tl.max(best)
    start = tl.where(winner < 0, length - 1, winner % WIDTH)
    places = tl.arange(0, triton.next_power_of_2(DRAFTS))
    guesses = tl.load(tokens + start + places % (length - start))
    tl.store(drafts + tl.program_id(0) * DRAFTS + places, guesses, places < DRAFTS)

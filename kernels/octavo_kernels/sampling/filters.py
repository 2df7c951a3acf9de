"""Min-p, top-k and top-p for one row, without sorting.

Each filter keeps the logits above some bound, so a draw from the filtered distribution is the best
noisy logit above it. A candidate is tested in one pass over the row. If it fails, all logits up to
its own are outside too, and the next candidate is the best above it. Ties at a bound are all kept.
"""

from __future__ import annotations

from octavo_kernels.language import tl, triton
from octavo_kernels.sampling.noise import gumbel
from octavo_kernels.sampling.settings import MIN_P, TEMPERATURE, TOP_K, TOP_P, load_float

LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def load_logits(row: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + tokens, tokens < VOCAB, float("-inf"))


@triton.jit
def best_token(scores: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """The largest score, and the lowest token that has it."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, 0x7FFFFFFF))


@triton.jit
def filtered_token(
    row: tl.tensor, record: tl.tensor, position: tl.tensor, token: tl.tensor, top: tl.tensor,
    VOCAB: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The draw under the filters, given the unfiltered draw `token` and the largest logit `top`."""
    temperature, top_p = load_float(record + TEMPERATURE), load_float(record + TOP_P)
    min_p, top_k = load_float(record + MIN_P), tl.load(record + TOP_K)
    floor = tl.full((), LOWEST, tl.float32)
    if min_p > 0.0:
        floor = tl.minimum(top + temperature * tl.log(min_p), top)
    if top_k > 0:
        floor = tl.maximum(floor, _top_k_floor(row, top_k, top, VOCAB, TILE))

    searching = top == top  # true, as a tensor
    while searching:
        logit = tl.load(row + token)
        searching = logit < floor
        if (logit >= floor) & (top_p < 1.0) & (logit < top):
            kept, above = _masses(row, floor, logit, top, temperature, VOCAB, TILE)
            searching = above >= top_p * kept
        if searching:
            token = _draw_above(row, record, position, floor, logit, temperature, VOCAB, TILE)
    return token


@triton.jit
def _masses(
    row: tl.tensor, floor: tl.tensor, logit: tl.tensor, top: tl.tensor, temperature: tl.tensor,
    VOCAB: tl.constexpr, TILE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The unnormalized probability from `floor` up, and strictly above `logit`."""
    kept, above = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    rate = 1.4426950408889634 / temperature
    for start in tl.range(0, VOCAB, TILE, num_stages=3):
        logits = load_logits(row, start + tl.arange(0, TILE), VOCAB)
        weights = tl.exp2((logits - top) * rate)
        kept += tl.where(logits >= floor, weights, 0.0)
        above += tl.where(logits > logit, weights, 0.0)
    return tl.sum(kept), tl.sum(above)


@triton.jit
def _draw_above(
    row: tl.tensor, record: tl.tensor, position: tl.tensor, floor: tl.tensor, logit: tl.tensor,
    temperature: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    best = tl.full((TILE,), float("-inf"), tl.float32)
    winners = tl.zeros((TILE,), tl.int32)
    for start in range(0, VOCAB, TILE):
        tokens = start + tl.arange(0, TILE)
        logits = load_logits(row, tokens, VOCAB)
        scores = logits + temperature * gumbel(record, position, tokens)
        better = (logits >= floor) & (logits > logit) & (scores > best)
        best, winners = tl.where(better, scores, best), tl.where(better, tokens, winners)
    return best_token(best, winners)[1]


@triton.jit
def _top_k_floor(
    row: tl.tensor, top_k: tl.tensor, top: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """A bound that the k largest logits reach and no smaller one does, by bisection."""
    lanes = tl.full((TILE,), float("-inf"), tl.float32)
    for start in tl.range(0, VOCAB, TILE, num_stages=3):
        lanes = tl.maximum(lanes, load_logits(row, start + tl.arange(0, TILE), VOCAB))
    # The k largest seldom share a lane, so a bound found in registers is seldom too low.
    pivot = tl.full((), LOWEST, tl.float32)
    trial, stride = top - 32.0, 16.0
    for _ in range(16):
        enough = tl.sum((lanes >= trial).to(tl.int32)) >= top_k
        pivot = tl.where(enough, trial, pivot)
        trial += tl.where(enough, stride, -stride)
        stride *= 0.5

    low, high = pivot, top  # the k-th largest lies in [low, high]
    while low < high:
        count, least_above, most_below = _survey(row, pivot, VOCAB, TILE)
        low = tl.where(count >= top_k, least_above, low)
        high = tl.where(count == top_k, low, tl.where(count < top_k, most_below, high))
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
    return low


@triton.jit
def _survey(row: tl.tensor, pivot: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """How many logits reach `pivot`, the least of them, and the largest of the others."""
    counts = tl.zeros((TILE,), tl.int32)
    least = tl.full((TILE,), float("inf"), tl.float32)
    most = tl.full((TILE,), float("-inf"), tl.float32)
    for start in tl.range(0, VOCAB, TILE, num_stages=3):
        logits = load_logits(row, start + tl.arange(0, TILE), VOCAB)
        reaches = logits >= pivot
        counts += reaches.to(tl.int32)
        least = tl.where(reaches, tl.minimum(least, logits), least)
        most = tl.where(reaches, most, tl.maximum(most, logits))
    return tl.sum(counts), tl.min(least), tl.max(most)

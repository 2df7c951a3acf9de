"""The online softmax that all attention kernels share.

A program holds a tile of query rows. Its state is (weighted sum of values, sum of weights, largest
logit), in base 2 and fp32. `SHAPE` has the constants `value_dim` and `value_block`.
"""

from __future__ import annotations

import math

from octavo_kernels.language import tl, triton

LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a row that has seen no key yet never computes -inf minus -inf.
NO_LOGIT = tl.constexpr(-1e30)


@triton.jit
def empty_state(ROWS: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    weighted = tl.zeros((ROWS, SHAPE.value_block), tl.float32)
    return weighted, tl.zeros((ROWS,), tl.float32), tl.full((ROWS,), NO_LOGIT, tl.float32)


@triton.jit
def capped(logits: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(logits / cap)"""
    return (tl.sigmoid(logits * (2.0 / cap)) * 2.0 - 1.0) * cap


@triton.jit
def weigh(logits: tl.tensor, scale: tl.tensor, total: tl.tensor, largest: tl.tensor) -> tl.tuple:
    """One tile's weights, the factor for what was summed before, and the new total and largest."""
    new_largest = tl.maximum(largest, tl.max(logits, 1) * scale)
    weights = tl.exp2(logits * scale - new_largest[:, None])
    decay = tl.exp2(largest - new_largest)
    return weights, decay, total * decay + tl.sum(weights, 1), new_largest


@triton.jit
def exact_row_sums(weights: tl.tensor) -> tl.tensor:
    """Sums of up to 128 weights from 0 to 1, in fixed point, so that their order cannot matter."""
    units = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(units, 1).to(tl.float32) * 2.0**-23


@triton.jit
def with_sinks(state: tl.tuple, sinks: tl.tensor, heads: tl.tensor, live: tl.tensor) -> tl.tuple:
    """A sink is one more logit, with no value. It belongs to a query's whole result, not a part."""
    weighted, total, largest = state
    if sinks is not None:
        sink = tl.load(sinks + heads, live, 0.0) * LOG2_E
        new_largest = tl.maximum(largest, sink)
        decay = tl.exp2(largest - new_largest)
        weighted, total = weighted * decay[:, None], total * decay + tl.exp2(sink - new_largest)
        largest = new_largest
    return weighted, total, largest


@triton.jit
def store_output(
    state: tl.tuple, out: tl.tensor, head_rows: tl.tensor, live: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    weighted, total, _ = state
    channels = tl.arange(0, SHAPE.value_block)[None, :]
    inside = live[:, None] & (channels < SHAPE.value_dim)
    result = weighted * (1.0 / tl.maximum(total, 1e-30))[:, None]
    tl.store(out + head_rows[:, None] * SHAPE.value_dim + channels, result, inside)


@triton.jit
def store_part(
    state: tl.tuple, parts: tl.tensor, part_lse: tl.tensor,
    head_rows: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """Keep a result over some of the keys, with its log-sum-exp, for the merge."""
    store_output(state, parts, head_rows, live, SHAPE)
    _, total, largest = state
    tl.store(part_lse + head_rows, largest + tl.log2(tl.maximum(total, 1e-30)), live)

"""Subroutines that the forward and backward kernels share. `SHAPE` is a `KernelShape`.

Queries and keys count from their sequence's first. Query i has position i + shift among the keys.
"""

from __future__ import annotations

from octavo_kernels.attention.keys import is_visible
from octavo_kernels.attention.softmax import capped
from octavo_kernels.language import tl, triton


@triton.jit
def find_tile(
    tile: tl.tensor, q_offsets: tl.tensor, k_offsets: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """A tile's place, its sequence's first row and length in q and then in k, and the shift."""
    sequence = tl.load(tile)
    q_row, k_row = tl.load(q_offsets + sequence), tl.load(k_offsets + sequence)
    num_queries = tl.load(q_offsets + sequence + 1) - q_row
    num_keys = tl.load(k_offsets + sequence + 1) - k_row
    shift = num_keys - num_queries if SHAPE.end_aligned else 0
    return tl.load(tile + 1), q_row, num_queries, k_row, num_keys, shift


@triton.jit
def held_queries(
    place: tl.tensor, num_queries: tl.tensor, num_keys: tl.tensor, shift: tl.tensor,
    SHAPE: tl.constexpr, HELD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's first query, and the keys that it sees. The last tile sees most, so it is first."""
    first = (tl.cdiv(num_queries, HELD) - 1 - place) * HELD
    first_key, end_key = 0, num_keys
    if SHAPE.causal:
        end_key = tl.minimum(tl.minimum(first + HELD, num_queries) + shift, num_keys)
    if SHAPE.window:
        first_key = tl.maximum(first + shift - SHAPE.window + 1, 0)
    return first, first_key, end_key


@triton.jit
def held_rows(
    head: tl.tensor, row: tl.tensor, first: tl.tensor, end: tl.tensor,
    HEADS: tl.constexpr, HELD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile's places in a dense [tokens, heads], and which of them are in the sequence."""
    tokens = first + tl.arange(0, HELD)
    return (row + tokens).to(tl.int64) * HEADS + head, tokens < end


@triton.jit
def unscaled_logits(held: tl.tensor, walked: tl.tensor, cap: tl.tensor) -> tl.tensor:
    logits = tl.dot(held, tl.trans(walked), input_precision="ieee")
    if cap is not None:
        logits = capped(logits, cap)
    return logits


@triton.jit
def hide(
    logits: tl.tensor, first_position: tl.tensor, first_key: tl.tensor, num_keys: tl.tensor,
    SHAPE: tl.constexpr, KEY_AXIS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Make hidden logits -inf. Most tiles have none, and skip the work."""
    QUERIES: tl.constexpr = logits.shape[1 - KEY_AXIS]
    KEYS: tl.constexpr = logits.shape[KEY_AXIS]
    any_hidden = first_key + KEYS > num_keys
    if SHAPE.causal:
        any_hidden |= first_key + KEYS > first_position + 1
    if SHAPE.window:
        any_hidden |= first_key < first_position + QUERIES - SHAPE.window
    if any_hidden:
        keys = first_key + tl.expand_dims(tl.arange(0, KEYS), 1 - KEY_AXIS)
        visible = keys < num_keys
        if SHAPE.causal:
            positions = first_position + tl.expand_dims(tl.arange(0, QUERIES), KEY_AXIS)
            seen = is_visible(keys, positions, SHAPE)
            visible = seen if SHAPE.end_aligned else visible & seen
        logits = tl.where(visible, logits, float("-inf"))
    return logits

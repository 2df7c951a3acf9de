"""The online softmax over paged keys that the decode and prefill kernels share.

A program holds a tile of query rows that read one KV head. Its state is (weighted sum of values,
sum of weights, largest logit), in base 2 and fp32. `SHAPE` is a `KernelShape`.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from octavo_kernels.attention.geometry import PagedGeometry, padded_width
from octavo_kernels.language import tl, triton

# Finite, so that a row that has seen no key yet never computes -inf minus -inf.
NO_LOGIT = tl.constexpr(-1e30)


class KernelShape(NamedTuple):
    """What the attention kernels are compiled for. Strides are the pools' page, slot and head."""

    heads: tl.constexpr
    group: tl.constexpr
    key_dim: tl.constexpr
    key_block: tl.constexpr
    value_dim: tl.constexpr
    value_block: tl.constexpr
    page_size: tl.constexpr
    window: tl.constexpr
    k_page: tl.constexpr
    k_slot: tl.constexpr
    k_head: tl.constexpr
    v_page: tl.constexpr
    v_slot: tl.constexpr
    v_head: tl.constexpr

    @classmethod
    @cache
    def of(
        cls,
        sizes: PagedGeometry,
        k_strides: tuple[int, ...],
        v_strides: tuple[int, ...],
        window: int,
    ) -> KernelShape:
        values = (
            sizes.num_heads, sizes.group,
            sizes.head_dim, padded_width(sizes.head_dim),
            sizes.value_dim, padded_width(sizes.value_dim),
            sizes.page_size, window, *k_strides[:3], *v_strides[:3],
        )  # fmt: skip
        return cls(*map(tl.constexpr, values))


@triton.jit
def load_queries(
    q: tl.tensor, head_rows: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """`head_rows` count heads from the first token's first head."""
    channels = tl.arange(0, SHAPE.key_block)[None, :]
    inside = live[:, None] & (channels < SHAPE.key_dim)
    return tl.load(q + head_rows[:, None] * SHAPE.key_dim + channels, inside, 0.0)


@triton.jit
def empty_state(ROWS: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    weighted = tl.zeros((ROWS, SHAPE.value_block), tl.float32)
    return weighted, tl.zeros((ROWS,), tl.float32), tl.full((ROWS,), NO_LOGIT, tl.float32)


@triton.jit
def attend_keys(
    state: tl.tuple, queries: tl.tensor, positions: tl.tensor, scale: tl.tensor,
    k_pool: tl.tensor, v_pool: tl.tensor, pages: tl.tensor, kv_head: tl.tensor,
    first_key: tl.tensor, end_key: tl.tensor,
    SHAPE: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Fold keys [first_key, end_key) of the sequence whose table row is `pages` into `state`.

    Unless MASKED, both bounds are multiples of KEYS and every row sees every key.
    """
    weighted, total, largest = state
    key_channels = tl.arange(0, SHAPE.key_block)[None, :]
    value_channels = tl.arange(0, SHAPE.value_block)[None, :]
    k_pool += kv_head.to(tl.int64) * SHAPE.k_head
    v_pool += kv_head.to(tl.int64) * SHAPE.v_head
    for start in range(first_key // KEYS * KEYS, end_key, KEYS):
        keys = start + tl.arange(0, KEYS)
        # Hidden slots may hold NaN, and zero times NaN is NaN: they are never loaded.
        wanted = ((keys >= first_key) & (keys < end_key)) | (not MASKED)
        if SHAPE.page_size >= KEYS:
            page = tl.load(pages + start // SHAPE.page_size).to(tl.int64)
        else:
            page = tl.load(pages + keys // SHAPE.page_size, wanted, 0).to(tl.int64)[:, None]
        slots = (keys % SHAPE.page_size).to(tl.int64)[:, None]
        k_tile = k_pool + page * SHAPE.k_page + slots * SHAPE.k_slot + key_channels
        v_tile = v_pool + page * SHAPE.v_page + slots * SHAPE.v_slot + value_channels
        k = tl.load(k_tile, wanted[:, None] & (key_channels < SHAPE.key_dim), 0.0)
        v = tl.load(v_tile, wanted[:, None] & (value_channels < SHAPE.value_dim), 0.0)

        logits = tl.dot(queries, tl.trans(k), input_precision="ieee")
        if MASKED:
            visible = wanted[None, :] & is_visible(keys[None, :], positions[:, None], SHAPE)
            logits = tl.where(visible, logits, float("-inf"))
        weights, decay, total, largest = weigh(logits, scale, total, largest)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
    return weighted, total, largest


@triton.jit
def is_visible(keys: tl.tensor, positions: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    visible = keys <= positions
    if SHAPE.window:
        visible &= keys > positions - SHAPE.window
    return visible


@triton.jit
def weigh(logits: tl.tensor, scale: tl.tensor, total: tl.tensor, largest: tl.tensor) -> tl.tuple:
    """One tile's weights, the factor for what was summed before, and the new total and largest."""
    new_largest = tl.maximum(largest, tl.max(logits, 1) * scale)
    weights = tl.exp2(logits * scale - new_largest[:, None])
    decay = tl.exp2(largest - new_largest)
    return weights, decay, total * decay + tl.sum(weights, 1), new_largest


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

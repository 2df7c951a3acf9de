"""How the plain kernels read queries and paged keys. `SHAPE` is a `KernelShape`."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.softmax import LOG2_E, capped, exact_row_sums, weigh
from octavo_kernels.fp8 import from_fp8
from octavo_kernels.language import tl, triton
from octavo_kernels.launching import padded_width


class KernelShape(NamedTuple):
    """What the attention kernels are compiled for. Strides are the pools' page, slot and head."""

    heads: tl.constexpr
    group: tl.constexpr
    key_dim: tl.constexpr  # without the tail
    key_block: tl.constexpr
    tail: tl.constexpr  # the channels of a latent row that are not its value
    tail_block: tl.constexpr
    value_dim: tl.constexpr
    value_block: tl.constexpr
    page_size: tl.constexpr
    window: tl.constexpr
    soft_cap: tl.constexpr  # in base 2
    invariant: tl.constexpr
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
        soft_cap: float,
        invariant: bool = False,
    ) -> KernelShape:
        key_dim = sizes.value_dim if sizes.latent else sizes.head_dim
        tail = sizes.head_dim - key_dim
        # Kernels take a group's number as its KV head, but a sole KV head may have several groups.
        if sizes.num_kv_heads == 1:
            k_strides, v_strides = (*k_strides[:2], 0), (*v_strides[:2], 0)
        values = (
            sizes.num_heads, sizes.group,
            key_dim, padded_width(key_dim), tail, padded_width(tail),
            sizes.value_dim, padded_width(sizes.value_dim),
            sizes.page_size, window, soft_cap * math.log2(math.e), invariant,
            *k_strides[:3], *v_strides[:3],
        )  # fmt: skip
        return cls(*map(tl.constexpr, values))


@triton.jit
def _load_rows(
    base: tl.tensor, starts: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    channels = tl.arange(0, BLOCK)[None, :]
    rows = tl.load(base + (starts[:, None] + channels), live[:, None] & (channels < WIDTH), 0)
    if rows.dtype == tl.uint8:
        rows = from_fp8(rows)
    return rows.to(DTYPE)


@triton.jit
def load_queries(
    q: tl.tensor, tokens: tl.tensor, heads: tl.tensor, positions: tl.tensor, live: tl.tensor,
    k_pool: tl.tensor, scale: tl.tensor, slopes: tl.tensor, kv_scales: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """All that `attend_keys` needs to know of a tile's rows. Parts that do not apply are unused."""
    # FP8 becomes float16 in one instruction, and bfloat16 in several.
    IN_HALF: tl.constexpr = k_pool.dtype.element_ty == tl.uint8 and q.dtype.element_ty != tl.float32
    DTYPE: tl.constexpr = tl.float16 if IN_HALF else q.dtype.element_ty
    starts = (tokens * SHAPE.heads + heads) * (SHAPE.key_dim + SHAPE.tail)
    main = _load_rows(q, starts, live, SHAPE.key_dim, SHAPE.key_block, DTYPE)
    tail = _load_rows(q + SHAPE.key_dim, starts, live, SHAPE.tail, SHAPE.tail_block, DTYPE)
    if kv_scales is not None:
        scale *= tl.load(kv_scales)
    slope = scale if slopes is None else tl.load(slopes + heads, live, 0.0)[:, None] * LOG2_E
    return main, tail, positions[:, None], scale, slope


@triton.jit
def _locate(
    pool: tl.tensor, pages: tl.tensor, start: tl.tensor, wanted: tl.tensor,
    PAGE_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A pointer, and from it the offsets of a tile's keys. Constant offsets cost no registers."""
    lanes = tl.arange(0, wanted.shape[0])
    if SHAPE.page_size >= wanted.shape[0]:
        page = tl.load(pages + start // SHAPE.page_size).to(tl.int64)
        pool += page * PAGE_STRIDE + tl.cast(start, tl.int32) % SHAPE.page_size * SLOT_STRIDE
        offsets = lanes * SLOT_STRIDE
    else:
        page = tl.load(pages + (start + lanes) // SHAPE.page_size, wanted, 0).to(tl.int64)
        offsets = page * PAGE_STRIDE + lanes % SHAPE.page_size * SLOT_STRIDE
    return pool, offsets


@triton.jit
def attend_keys(
    state: tl.tuple, queries: tl.tuple,
    k_pool: tl.tensor, v_pool: tl.tensor, pages: tl.tensor, kv_head: tl.tensor,
    first_key: tl.tensor, end_key: tl.tensor,
    SHAPE: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Fold keys [first_key, end_key) of the sequence whose table row is `pages` into `state`.

    Unless MASKED, both bounds are multiples of KEYS and every row sees every key.
    """
    weighted, total, largest = state
    main, tail, positions, scale, slope = queries
    k_pool += kv_head.to(tl.int64) * SHAPE.k_head
    v_pool += kv_head.to(tl.int64) * SHAPE.v_head
    for start in range(first_key // KEYS * KEYS, tl.where(first_key < end_key, end_key, 0), KEYS):
        keys = start + tl.arange(0, KEYS)
        # Hidden slots may hold NaN, and zero times NaN is NaN: they are never loaded.
        wanted = ((keys >= first_key) & (keys < end_key)) | (not MASKED)
        k_base, k_rows = _locate(k_pool, pages, start, wanted, SHAPE.k_page, SHAPE.k_slot, SHAPE)
        k = _load_rows(k_base, k_rows, wanted, SHAPE.key_dim, SHAPE.key_block, main.dtype)
        if SHAPE.tail:
            v, k_base = k, k_base + SHAPE.key_dim
            k_tail = _load_rows(k_base, k_rows, wanted, SHAPE.tail, SHAPE.tail_block, main.dtype)
        else:
            v_base, rows = _locate(v_pool, pages, start, wanted, SHAPE.v_page, SHAPE.v_slot, SHAPE)
            v = _load_rows(v_base, rows, wanted, SHAPE.value_dim, SHAPE.value_block, main.dtype)

        logits, factor = tl.dot(main, tl.trans(k), input_precision="ieee"), scale
        if SHAPE.tail:
            logits = tl.dot(tail, tl.trans(k_tail), logits, input_precision="ieee")
        if SHAPE.soft_cap > 0:
            logits, factor = capped(logits * factor, SHAPE.soft_cap), 1.0
        if len(slope.shape):
            logits, factor = logits * factor + slope * (keys[None, :] - positions), 1.0
        if MASKED:
            visible = wanted[None, :] & is_visible(keys[None, :], positions, SHAPE)
            logits = tl.where(visible, logits, float("-inf"))
        weights, decay, summed, largest = weigh(logits, factor, total, largest)
        total = total * decay + exact_row_sums(weights) if SHAPE.invariant else summed
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
    return weighted, total, largest


@triton.jit
def is_visible(keys: tl.tensor, positions: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    visible = keys <= positions
    if SHAPE.window:
        visible &= keys > positions - SHAPE.window
    return visible


@triton.jit
def with_value_scale(state: tl.tuple, kv_scales: tl.tensor) -> tl.tuple:
    weighted, total, largest = state
    if kv_scales is not None:
        weighted *= tl.load(kv_scales + 1)
    return weighted, total, largest

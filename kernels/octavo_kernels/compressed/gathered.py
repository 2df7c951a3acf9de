"""The kernel behind `compressed_attention` and `sparse_latent_attention`.

A token's window and then its other rows form one list. A program takes some heads of one token
through one split of that list, so few tokens still fill the GPU. A second kernel merges the splits.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.attention.softmax import (
    LOG2_E,
    NO_LOGIT,
    empty_state,
    store_output,
    store_part,
    weigh,
)
from octavo_kernels.compressed.rounding import Packing, load_packed
from octavo_kernels.compressed.rows import Source, load_place, locate
from octavo_kernels.fp8 import from_fp8
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.launching import padded_width

HIDDEN = -1e20
_HIDDEN = tl.constexpr(HIDDEN)
_MAX_SPLITS = 32
_NO_SOURCE = (None, None, 0, 0, 0, 0)


class Call(NamedTuple):
    """An op's checked arguments. `near` holds the window, and `far` the rows that may be chosen."""

    q: Tensor
    positions: Tensor
    sequences: Tensor | None
    value_dim: int
    scale: float
    near: Source | None
    window: int
    sinks: Tensor | None
    far: Source | None
    ratio: int
    mask: Tensor | None
    chosen: Tensor | None
    packing: Packing | None

    @property
    def row_dtype(self) -> torch.dtype:
        return next(source for source in (self.near, self.far) if source).pool.dtype


class _Shape(NamedTuple):
    heads: tl.constexpr
    width: tl.constexpr
    value_dim: tl.constexpr
    value_block: tl.constexpr
    key_only_block: tl.constexpr
    window: tl.constexpr
    ratio: tl.constexpr
    num_chosen: tl.constexpr


class _Tile(NamedTuple):
    heads: int
    keys: int
    num_warps: int
    num_stages: int
    programs_per_sm: int  # to aim for, by splitting the lists


def _choose_tile(call: Call, gpu: launching.Gpu) -> _Tile:
    """From timing V4-Flash's and V3.2's shapes on an H100. Other cards get what fits them."""
    num_tokens, heads, _ = call.q.shape
    if call.q.dtype == torch.float32:
        return _Tile(16, 16, 8, 1, 1)
    if num_tokens <= 16 or heads <= 16 or gpu.architecture != 90:
        return _Tile(16, 32, 4, 2, 2)
    return _Tile(64, 32, 8, 3, 1)


def attend(call: Call, out: Tensor, gpu: launching.Gpu) -> None:
    q, near, far, value_dim = call.q, call.near, call.far, call.value_dim
    num_tokens, heads, width = q.shape
    num_chosen = 0 if call.chosen is None else call.chosen.size(1)
    sizes = (
        heads, width, value_dim, padded_width(value_dim), padded_width(width - value_dim),
        call.window, call.ratio, num_chosen,
    )  # fmt: skip
    shape, tile = _Shape(*map(tl.constexpr, sizes)), _choose_tile(call, gpu)
    programs = num_tokens * launching.ceil_div(heads, tile.heads)
    near_rows = call.window or (near.end - near.first if near else 0)
    most_rows = near_rows + (min(num_chosen or far.end, far.end) if far else 0)
    room = min(tile.programs_per_sm * gpu.num_sms // programs, _MAX_SPLITS)
    splits = max(min(room, launching.ceil_div(most_rows, tile.keys)), 1)
    num_parts = num_tokens * heads * splits if splits > 1 else 1
    parts = q.new_empty(num_parts, value_dim, dtype=torch.float32)
    part_lse = parts.new_empty(num_parts)
    mask_sizes = (0, 0) if call.mask is None else (call.mask.stride(0), call.mask.size(1))
    launching.launch(
        _gathered_kernel, gpu, (programs, splits),
        q, call.positions, call.sequences, call.sinks, call.scale,
        *(near.arguments if near else _NO_SOURCE), *(far.arguments if far else _NO_SOURCE),
        call.mask, *mask_sizes, call.chosen,
        out, parts, part_lse,
        SHAPE=shape, NEAR=near and near.layout, FAR=far and far.layout,
        PACKING=call.packing and call.packing.for_kernel(), HEADS=tile.heads, KEYS=tile.keys,
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip
    if splits > 1:
        launching.launch(
            _merge_kernel, gpu, (num_tokens * heads,), parts, part_lse, splits, out,
            SHAPE=shape, MAX_SPLITS=_MAX_SPLITS, STEP=8,
        )  # fmt: skip


@triton.jit
def _list_rows(
    entries: tl.tensor, end: tl.tensor, counts: tl.tuple, sequence: tl.tensor,
    near: tl.tuple, far: tl.tuple, mask: tl.tensor, chosen: tl.tensor,
    NEAR: tl.constexpr, FAR: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Pointers to the rows at `entries` of a token's list, and their bias: -inf if hidden."""
    oldest, num_near, num_visible = counts
    bias = tl.zeros(entries.shape, tl.float32)
    is_near = entries < tl.minimum(num_near, end)
    wanted = is_near
    if NEAR is not None:
        rows = locate(near, sequence, oldest + entries, is_near, NEAR)
    if FAR is not None:
        indexes, is_far = entries - num_near, (entries >= num_near) & (entries < end)
        if chosen is not None:
            indexes = tl.load(chosen + indexes, is_far, -1)
            is_far = (indexes >= 0) & (indexes < num_visible)
        if mask is not None:
            bias = tl.load(mask + indexes, is_far, 0.0)
            is_far &= bias > _HIDDEN
        far_rows = locate(far, sequence, indexes, is_far, FAR)
        rows = far_rows if NEAR is None else tl.where(is_near, rows, far_rows)
        wanted |= is_far
    return rows, tl.where(wanted, bias, float("-inf"))


@triton.jit
def _load_channels(
    rows: tl.tensor, wanted: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr,
    BLOCK: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    channels = FIRST + tl.arange(0, BLOCK)[None, :]
    tile = tl.load(rows + channels, wanted & (channels < END), 0)
    if tile.dtype == tl.uint8:
        tile = from_fp8(tile).to(DTYPE)
    return tile


@triton.jit(
    do_not_specialize=[
        "near_size", "near_first", "near_end", "near_shift",
        "far_size", "far_first", "far_end", "far_shift", "mask_stride", "mask_width",
    ]
)  # fmt: skip
def _gathered_kernel(
    q: tl.tensor, positions: tl.tensor, sequences: tl.tensor, sinks: tl.tensor,
    scale: tl.tensor,
    near_pool: tl.tensor, near_table: tl.tensor, near_size: tl.tensor,
    near_first: tl.tensor, near_end: tl.tensor, near_shift: tl.tensor,
    far_pool: tl.tensor, far_table: tl.tensor, far_size: tl.tensor,
    far_first: tl.tensor, far_end: tl.tensor, far_shift: tl.tensor,
    mask: tl.tensor, mask_stride: tl.tensor, mask_width: tl.tensor, chosen: tl.tensor,
    out: tl.tensor, parts: tl.tensor, part_lse: tl.tensor,
    SHAPE: tl.constexpr, NEAR: tl.constexpr, FAR: tl.constexpr, PACKING: tl.constexpr,
    HEADS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = q.dtype.element_ty
    HEAD_BLOCKS: tl.constexpr = (SHAPE.heads + HEADS - 1) // HEADS
    VALUE: tl.constexpr = SHAPE.value_dim
    near = near_pool, near_table, near_size, near_first, near_end, near_shift
    far = far_pool, far_table, far_size, far_first, far_end, far_shift
    token = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64)
    heads = tl.program_id(0) % HEAD_BLOCKS * HEADS + tl.arange(0, HEADS)
    live, head_rows = heads < SHAPE.heads, token * SHAPE.heads + heads
    split, num_splits = tl.program_id(1), tl.num_programs(1)

    sequence, length = load_place(positions, sequences, token)
    oldest = tl.maximum(length - SHAPE.window, near_first) if SHAPE.window else near_first
    num_near = tl.maximum(tl.minimum(length, near_end) - oldest, 0)
    num_visible = tl.minimum(length // max(SHAPE.ratio, 1), far_end)
    lacks_rows = (length > 0) & ((length <= near_first) | (length > near_end)) & (NEAR is not None)
    if mask is not None:
        mask += token * mask_stride
        lacks_rows |= num_visible > mask_width
        num_visible = tl.minimum(num_visible, mask_width)
    counts, count = (oldest, num_near, num_visible), num_near + num_visible
    if chosen is not None:
        chosen += token * SHAPE.num_chosen
        count = num_near + tl.where(num_visible > 0, SHAPE.num_chosen, 0)
    split_size = tl.cdiv(count, num_splits * KEYS) * KEYS
    first, end = split * split_size, tl.minimum((split + 1) * split_size, count)

    weighted, total, largest = empty_state(HEADS, SHAPE)
    if sinks is not None:
        sink = tl.load(sinks + heads, live, 0.0) * LOG2_E
        largest = tl.where(split == 0, tl.maximum(sink, NO_LOGIT), largest)
        total = tl.where(largest > NO_LOGIT, 1.0, total)
    wait_for_previous_kernel(PDL)

    entries = tl.arange(0, KEYS)
    rows, bias = _list_rows(
        first + entries, end, counts, sequence, near, far, mask, chosen, NEAR, FAR
    )
    q_rows = q + head_rows[:, None] * SHAPE.width
    queries = _load_channels(q_rows, live[:, None], 0, VALUE, SHAPE.value_block, DTYPE)
    if SHAPE.width > VALUE:
        more_queries = _load_channels(
            q_rows, live[:, None], VALUE, SHAPE.width, SHAPE.key_only_block, DTYPE
        )
    for start in range(first, end, KEYS):
        wanted = (bias > _HIDDEN)[:, None]
        if PACKING is not None:
            values = load_packed(rows[:, None], wanted, DTYPE, PACKING)
        else:
            values = _load_channels(rows[:, None], wanted, 0, VALUE, SHAPE.value_block, DTYPE)
        logits = tl.dot(queries, tl.trans(values), input_precision="ieee")
        if SHAPE.width > VALUE:
            more_keys = _load_channels(
                rows[:, None], wanted, VALUE, SHAPE.width, SHAPE.key_only_block, DTYPE
            )
            logits = tl.dot(more_queries, tl.trans(more_keys), logits, input_precision="ieee")
        logits += (bias / scale)[None, :]
        weights, decay, total, largest = weigh(logits, scale * LOG2_E, total, largest)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(DTYPE), values, weighted, input_precision="ieee")
        # The next rows are looked up here, so that their loads can start an iteration early.
        rows, bias = _list_rows(
            start + KEYS + entries, end, counts, sequence, near, far, mask, chosen, NEAR, FAR
        )
    let_next_kernel_start(PDL)

    state = tl.where(lacks_rows, float("nan"), weighted), total, largest
    if num_splits == 1:
        store_output(state, out, head_rows, live, SHAPE)
    else:
        store_part(state, parts, part_lse, head_rows * num_splits + split, live, SHAPE)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_kernel(
    parts: tl.tensor, part_lse: tl.tensor, num_splits: tl.tensor, out: tl.tensor,
    SHAPE: tl.constexpr, MAX_SPLITS: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    head_row = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, SHAPE.value_block)
    inside = channels < SHAPE.value_dim
    part_lse += head_row * num_splits
    parts += head_row * num_splits * SHAPE.value_dim + channels[None, :]
    wait_for_previous_kernel(PDL)

    every = tl.arange(0, MAX_SPLITS)
    all_lse = tl.load(part_lse + every, every < num_splits, float("-inf"))
    largest = tl.max(all_lse)
    weighted = tl.zeros((STEP, SHAPE.value_block), tl.float32)
    for start in range(0, num_splits, STEP):
        splits = start + tl.arange(0, STEP)[:, None]
        lse = tl.load(part_lse + splits, splits < num_splits, float("-inf"))
        part = tl.load(parts + splits * SHAPE.value_dim, (splits < num_splits) & inside[None, :], 0)
        weighted += tl.exp2(lse - largest) * part
    result = tl.sum(weighted, 0) / tl.sum(tl.exp2(all_lse - largest))
    tl.store(out + head_row * SHAPE.value_dim + channels, result, inside)

"""Decode attention: a few queries for each sequence. A program is one worker of one KV head."""

from __future__ import annotations

from typing import NamedTuple

from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.keys import attend_keys, load_queries, with_value_scale
from octavo_kernels.attention.softmax import empty_state, store_output, store_part, with_sinks
from octavo_kernels.attention.stream_k import claim_part, find_interval, next_segment, own_queries
from octavo_kernels.fp8 import FP8
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.launching import padded_width

_BRIEF_KEYS = tl.constexpr(128)  # for each worker. With no more, the kernel is bound by latency


class DecodeTile(NamedTuple):
    keys: int
    num_warps: int
    num_stages: int
    programs_per_sm: int


def choose_tile(sizes: PagedGeometry) -> DecodeTile:
    """Small tiles leave room on an SM for the next projection's weights."""
    if sizes.padded_row_bytes > 1024:
        return DecodeTile(16, 8, 1, 1)
    if sizes.padded_row_bytes == 1024 and (sizes.latent or sizes.dtype.itemsize == 2):
        return DecodeTile(32, 4, 3, 2)
    if sizes.stored_dtype == FP8 and sizes.padded_row_bytes <= 256:
        return DecodeTile(128, 4, 3, 2)
    return DecodeTile(min(64, (16 << 10) // sizes.padded_row_bytes), 4, 3, 4)


def choose_rows(sizes: PagedGeometry, num_queries: int) -> int:
    """The query heads that a program holds: all of a sequence's, as far as their sums fit."""
    most = max(min((16 << 10) // sizes.padded_row_bytes, 64), padded_width(sizes.group))
    return min(padded_width(sizes.group * num_queries), most)


@triton.jit(do_not_specialize=["num_seqs"])
def decode_kernel(
    q: tl.tensor, k_pool: tl.tensor, v_pool: tl.tensor, out: tl.tensor, scale: tl.tensor,
    sinks: tl.tensor, slopes: tl.tensor, kv_scales: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    num_seqs: tl.tensor, num_queries: tl.tensor, merges: tl.tensor,
    parts: tl.tensor, part_lse: tl.tensor, split_seqs: tl.tensor,
    SHAPE: tl.constexpr, SEQS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    decodes = lengths, num_queries
    cursor, interval = find_interval(decodes, merges, tl.arange(0, SEQS), num_seqs, SHAPE, KEYS)
    if interval[2] * KEYS <= _BRIEF_KEYS:
        let_next_kernel_start(PDL)
    kv_head = tl.program_id(0)
    offsets, heads, live = own_queries(tl.arange(0, ROWS), num_queries, SHAPE)

    while cursor[1] < interval[1]:
        seq = cursor[0]
        row = seq if rows is None else tl.load(rows + seq)
        cursor, segment = next_segment(cursor, interval, decodes, merges, SHAPE, KEYS)
        low, high, num_parts, is_first = segment
        if low < high:
            tokens = seq * num_queries + offsets
            positions = tl.load(lengths + seq) - num_queries + offsets
            wait_for_previous_kernel(PDL)  # only now, since the loads so far need not wait
            queries = load_queries(
                q, tokens, heads, positions, live, k_pool, scale, slopes, kv_scales, SHAPE
            )
            state = attend_keys(
                empty_state(ROWS, SHAPE), queries, k_pool, v_pool, table + row * table_stride,
                kv_head, low, high, SHAPE, KEYS, MASKED=True,
            )  # fmt: skip
            state = with_value_scale(state, kv_scales)
            part = claim_part(split_seqs, seq, num_parts, is_first)
            if num_parts == 0:
                whole = with_sinks(state, sinks, heads, live)
                store_output(whole, out, tokens * SHAPE.heads + heads, live, SHAPE)
            else:
                part_rows = (part * num_queries + offsets) * SHAPE.heads + heads
                store_part(state, parts, part_lse, part_rows, live, SHAPE)
    wait_for_previous_kernel(PDL)  # for a program without work
    let_next_kernel_start(PDL)

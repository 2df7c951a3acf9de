"""Decode attention: one query for each sequence. A program is one worker of one KV head."""

from __future__ import annotations

from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.runs import claim_part, find_run, next_segment
from octavo_kernels.attention.softmax import (
    attend_keys,
    empty_state,
    load_queries,
    store_output,
    store_part,
)
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

PROGRAMS_PER_SM = 4
_BRIEF_KEYS = tl.constexpr(128)  # so few for each worker that the kernel is all latency


def tile_keys(sizes: PagedGeometry) -> int:
    """Small tiles leave room on an SM for the next projection's weights."""
    return min(64, (16 << 10) // sizes.padded_row_bytes)


@triton.jit(do_not_specialize=["num_seqs"])
def decode_kernel(
    q: tl.tensor, k_pool: tl.tensor, v_pool: tl.tensor, out: tl.tensor, scale: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    num_seqs: tl.tensor, merges: tl.tensor,
    parts: tl.tensor, part_lse: tl.tensor, split_seqs: tl.tensor,
    SHAPE: tl.constexpr, SEQS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    cursor, run = find_run(lengths, merges, tl.arange(0, SEQS), num_seqs, SHAPE, KEYS)
    if run[2] * KEYS <= _BRIEF_KEYS:
        let_next_kernel_start(OVERLAP)
    kv_head = tl.program_id(0)
    live = tl.arange(0, ROWS) < SHAPE.group
    heads = kv_head * SHAPE.group + tl.arange(0, ROWS)
    wait_for_previous_kernel(OVERLAP)

    while cursor[1] < run[1]:
        seq = cursor[0]
        row = seq if rows is None else tl.load(rows + seq)
        cursor, segment = next_segment(cursor, run, lengths, merges, SHAPE, KEYS)
        low, high, num_parts, is_first = segment
        if low < high:
            queries = load_queries(q, seq * SHAPE.heads + heads, live, SHAPE)
            state = attend_keys(
                empty_state(ROWS, SHAPE), queries, tl.full((ROWS,), high - 1, tl.int32), scale,
                k_pool, v_pool, table + row * table_stride, kv_head, low, high,
                SHAPE, KEYS, MASKED=True,
            )  # fmt: skip
            part = claim_part(split_seqs, seq, num_parts, is_first)
            if num_parts == 0:
                store_output(state, out, seq * SHAPE.heads + heads, live, SHAPE)
            else:
                store_part(state, parts, part_lse, part * SHAPE.heads + heads, live, SHAPE)
    let_next_kernel_start(OVERLAP)

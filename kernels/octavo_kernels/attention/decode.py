"""Decode attention: one query for each sequence.

The key tiles of all sequences are laid end to end and dealt out in equal runs to a fixed number
of workers for each KV head. So one long sequence, many short ones or any mix fills the GPU evenly,
and the host plans nothing. A sequence that spans workers leaves one part in each for the merge.
"""

from __future__ import annotations

from typing import NamedTuple

from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.plan import MERGE_FIELDS
from octavo_kernels.attention.softmax import (
    attend_keys,
    empty_state,
    load_queries,
    store_output,
    store_part,
)
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.launching import Gpu


class DecodeTile(NamedTuple):
    keys: int
    num_warps: int
    num_stages: int
    num_workers: int  # for each KV head


def choose_tile(sizes: PagedGeometry, gpu: Gpu) -> DecodeTile:
    """Tiles of at most 16 KiB, and two programs on each SM."""
    keys = min(64, (16 << 10) // sizes.padded_row_bytes)
    num_stages = 5 if gpu.shared_bytes > 200 << 10 and sizes.dtype.itemsize == 2 else 2
    return DecodeTile(keys, 4, num_stages, max(2 * gpu.num_sms // sizes.num_kv_heads, 1))


@triton.jit
def _work(
    lengths: tl.tensor, merges: tl.tensor, seq: tl.tensor, live: tl.tensor,
    SHAPE: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A sequence's length, shared keys, first key and cost: its tiles, and one for setting up."""
    length = tl.load(lengths + seq, live, 0)
    shared = tl.zeros_like(length)
    if merges is not None:
        shared = tl.load(merges + seq * MERGE_FIELDS + 2, live, 0)
    first_key = shared
    if SHAPE.window:
        first_key = tl.maximum(length - SHAPE.window, shared)
    cost = tl.where(length > 0, tl.cdiv(length, KEYS) - first_key // KEYS + 1, 0)
    return length, shared, first_key, cost


@triton.jit(do_not_specialize=["num_seqs"])
def decode_kernel(
    q: tl.tensor, k_pool: tl.tensor, v_pool: tl.tensor, out: tl.tensor, scale: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    num_seqs: tl.tensor, merges: tl.tensor,
    parts: tl.tensor, part_lse: tl.tensor, split_seqs: tl.tensor,
    SHAPE: tl.constexpr, SEQS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(OVERLAP)
    kv_head, worker = tl.program_id(0), tl.program_id(1)
    all_seqs = tl.arange(0, SEQS)
    costs = _work(lengths, merges, all_seqs, all_seqs < num_seqs, SHAPE, KEYS)[3]
    total_cost = tl.sum(costs)
    run = tl.maximum(tl.cdiv(total_cost, tl.num_programs(1)), 1)
    run_start = worker * run
    run_end = tl.minimum(run_start + run, total_cost)
    behind = tl.cumsum(costs, 0) <= run_start
    seq = tl.sum(behind.to(tl.int32))
    seq_start = tl.sum(tl.where(behind, costs, 0))
    live = tl.arange(0, ROWS) < SHAPE.group
    heads = kv_head * SHAPE.group + tl.arange(0, ROWS)
    wait_for_previous_kernel(OVERLAP)

    while seq_start < run_end:
        length, shared, first_key, cost = _work(lengths, merges, seq, True, SHAPE, KEYS)
        row = seq if rows is None else tl.load(rows + seq)
        tiles_start = seq_start + 1
        shift = first_key // KEYS - tiles_start  # from a place in the line to a tile of `seq`
        low = tl.maximum((run_start + shift) * KEYS, first_key)
        high = tl.minimum((run_end + shift) * KEYS, length)
        if low < high:
            queries = load_queries(q, seq * SHAPE.heads + heads, live, SHAPE)
            state = attend_keys(
                empty_state(ROWS, SHAPE), queries, tl.full((ROWS,), length - 1, tl.int32), scale,
                k_pool, v_pool, table + row * table_stride, kv_head, low, high,
                SHAPE, KEYS, MASKED=True,
            )  # fmt: skip
            num_parts = (seq_start + cost - 1) // run - tiles_start // run + 1
            # Along the line neither `seq` nor `worker` falls, so their sum names a part.
            part = seq + worker
            if num_parts == 1 and shared == 0:
                num_parts = 0
                store_output(state, out, seq * SHAPE.heads + heads, live, SHAPE)
            else:
                store_part(state, parts, part_lse, part * SHAPE.heads + heads, live, SHAPE)
            if low == first_key and kv_head == 0:
                tl.store(split_seqs + 2 * seq, part)
                tl.store(split_seqs + 2 * seq + 1, num_parts)
        seq_start += cost
        seq += 1

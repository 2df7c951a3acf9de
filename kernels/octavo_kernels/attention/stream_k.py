"""Divides decode attention evenly among workers, on the device, as Stream-K does a matmul.

The key tiles of all sequences are laid end to end in a line, which is cut into equal intervals for
a fixed number of workers for each KV head. So one long sequence, many short ones or any mix fills
the GPU evenly, and the host plans nothing. A segment is one sequence's keys within one interval.
A sequence with several segments leaves a part for each, which the merge joins.

A cursor is (sequence, where it starts in the line). An interval is (start, end, a full one's size).
`decodes` is (the sequences' lengths, the number of queries that each has).
"""

from __future__ import annotations

from octavo_kernels.attention.plan import MERGE_FIELDS
from octavo_kernels.language import tl, triton


@triton.jit
def _measure(
    decodes: tl.tuple, merges: tl.tensor, seq: tl.tensor, live: tl.tensor,
    SHAPE: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A sequence's length, shared keys, first key and cost: its tiles, and one for setting up."""
    lengths, num_queries = decodes
    length = tl.load(lengths + seq, live, 0)
    shared = length * 0
    if merges is not None:
        shared = tl.load(merges + seq * num_queries * MERGE_FIELDS + 2, live, 0)
    first_key = shared
    if SHAPE.window:
        first_key = tl.maximum(length - num_queries + 1 - SHAPE.window, shared)
    cost = tl.where(length > 0, (length + KEYS - 1) // KEYS - first_key // KEYS + 1, 0)
    return length, shared, first_key, cost


@triton.jit
def find_interval(
    decodes: tl.tuple, merges: tl.tensor, seqs: tl.tensor, num_seqs: tl.tensor,
    SHAPE: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Worker `program_id(1)`'s cursor and interval. `seqs` counts from 0 to at least `num_seqs`."""
    costs = _measure(decodes, merges, seqs, seqs < num_seqs, SHAPE, KEYS)[3]
    total = tl.sum(costs, 0)
    share = tl.maximum((total + tl.num_programs(1) - 1) // tl.num_programs(1), 1)
    start = tl.program_id(1) * share
    behind = tl.cumsum(costs, 0) <= start
    cursor = tl.sum(behind.to(tl.int32), 0), tl.sum(tl.where(behind, costs, 0), 0)
    return cursor, (start, tl.minimum(start + share, total), share)


@triton.jit
def next_segment(
    cursor: tl.tuple, interval: tl.tuple, decodes: tl.tuple, merges: tl.tensor,
    SHAPE: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The cursor after this sequence, and this worker's segment of it.

    A segment is (first key, end key, number of parts, whether it is the first of them). It may be
    empty. With no parts, it is the sequence's whole result.
    """
    seq, seq_start = cursor
    start, end, share = interval
    length, shared, first_key, cost = _measure(decodes, merges, seq, seq >= 0, SHAPE, KEYS)
    shift = first_key // KEYS - (seq_start + 1)  # from a place in the line to a tile of `seq`
    low = tl.maximum((start + shift) * KEYS, first_key)
    high = tl.minimum((end + shift) * KEYS, length)
    num_parts = (seq_start + cost - 1) // share - (seq_start + 1) // share + 1
    num_parts = tl.where((num_parts == 1) & (shared == 0), 0, num_parts)
    return (seq + 1, seq_start + cost), (low, high, num_parts, low == first_key)


@triton.jit
def claim_part(
    split_seqs: tl.tensor, seq: tl.tensor, num_parts: tl.tensor, is_first: tl.tensor
) -> tl.tensor:
    """The part for this worker's segment of `seq`. The first records where all are, for the merge.

    Query `i` has the part `part * num_queries + i` of the scratch memory.
    """
    part = seq + tl.program_id(1)  # along the line neither term falls, so the sum is unique
    if is_first & (tl.program_id(0) == 0):
        tl.store(split_seqs + 2 * seq, part)
        tl.store(split_seqs + 2 * seq + 1, num_parts)
    return part


@triton.jit
def own_queries(rows: tl.tensor, num_queries: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """For each of a program's `rows`: which of a sequence's queries, which head, and if it exists.

    The heads of all queries are laid end to end. Where one program cannot hold them all, axis 2 of
    the grid counts several. They run at the same time, so all but one find the keys in L2.
    """
    rows += tl.program_id(2) * rows.shape[0]
    if num_queries == 1:  # Triton compiles for a 1, and then sees that all rows have one position.
        offsets, members, live = rows * 0, rows, rows < SHAPE.group
    else:
        offsets, members = rows // SHAPE.group, rows % SHAPE.group
        live = offsets < num_queries
    return offsets, tl.program_id(0) * SHAPE.group + members, live

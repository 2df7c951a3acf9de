"""Decode attention whose reads never pause: a producer warp runs ahead across sequences.

The few queries of a KV head would waste a matmul's 64 rows, so everything is transposed: rows are
keys or value channels, and columns are query heads.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from octavo_kernels.attention.runs import claim_part, find_run, next_segment
from octavo_kernels.attention.softmax import NO_LOGIT
from octavo_kernels.hopper.copies import MATRIX_LAYOUT
from octavo_kernels.hopper.pages import (
    SLOTS,
    fill,
    give_back,
    locate,
    new_ring,
    num_zero_rows,
    take,
)
from octavo_kernels.language import let_next_kernel_start, wait_for_previous_kernel

PROGRAMS_PER_SM = 2
STAGES = gl.constexpr(3)


@gluon.jit
def _produce(
    k_pool: gl.tensor, v_pool: gl.tensor, table: gl.tensor, table_stride: gl.tensor,
    rows: gl.tensor, work: gl.tuple, SHAPE: gl.constexpr, merges: gl.tensor,
) -> None:  # fmt: skip
    ring, cursor, run, lengths = work
    step = 0
    while cursor[1] < run[1]:
        pages = table + (cursor[0] if rows is None else gl.load(rows + cursor[0])) * table_stride
        cursor, segment = next_segment(cursor, run, lengths, merges, SHAPE, SLOTS)
        for start in range(segment[0], segment[1], SLOTS):
            place = locate(pages, gl.program_id(0), start, segment[1], SHAPE)
            fill(ring, step, k_pool, place, v_pool, place)
            step += 1


@gluon.jit
def _consume(
    q: gl.tensor, scale: gl.tensor, work: gl.tuple, results: gl.tuple,
    SHAPE: gl.constexpr, COLUMNS: gl.constexpr, merges: gl.tensor,
) -> None:  # fmt: skip
    ring, cursor, run, lengths = work
    out, parts, part_lse, split_seqs = results
    WIDTH: gl.constexpr = SHAPE.key_dim
    PRODUCTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    LOADS: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [4, 1], [1, 0])
    queries = gl.allocate_shared_memory(q.dtype.element_ty, [COLUMNS, WIDTH], MATRIX_LAYOUT)
    shared_weights = gl.allocate_shared_memory(q.dtype.element_ty, [COLUMNS, SLOTS], MATRIX_LAYOUT)
    members = gl.arange(0, COLUMNS, gl.SliceLayout(1, LOADS))[:, None]
    query_offsets = members * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LOADS))[None, :]
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, PRODUCTS))
    slots = gl.arange(0, SLOTS, gl.SliceLayout(1, PRODUCTS))[:, None]
    offsets = columns[None, :] * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(1, PRODUCTS))[:, None]
    first_head, live = gl.program_id(0) * SHAPE.group, columns < SHAPE.group

    step = 0
    while cursor[1] < run[1]:
        seq = cursor[0]
        first_row = (seq * SHAPE.heads + first_head) * WIDTH
        fetched = gl.load(q + first_row + query_offsets, members < SHAPE.group, 0.0)
        cursor, segment = next_segment(cursor, run, lengths, merges, SHAPE, SLOTS)
        low, high, num_parts, is_first = segment
        if low < high:
            queries.store(fetched)
            fence_async_shared()
            weighted = gl.zeros([WIDTH, COLUMNS], gl.float32, PRODUCTS)
            totals = gl.zeros([SLOTS, COLUMNS], gl.float32, PRODUCTS)
            largest = gl.full([COLUMNS], NO_LOGIT, gl.float32, gl.SliceLayout(0, PRODUCTS))
            for start in range(low, high, SLOTS):
                k, v = take(ring, step)
                unused = gl.zeros([SLOTS, COLUMNS], gl.float32, PRODUCTS)
                logits = warpgroup_mma(k, queries.permute((1, 0)), unused, use_acc=False)
                logits = gl.where(
                    slots >= num_zero_rows(start, high), logits * scale, float("-inf")
                )
                new_largest = gl.maximum(largest, gl.max(logits, 0))
                weights = gl.exp2(logits - new_largest[None, :])
                decay = gl.exp2(largest - new_largest)[None, :]
                totals, largest = totals * decay + weights, new_largest
                operand = shared_weights.permute((1, 0))
                operand.store(weights.to(q.dtype.element_ty))
                fence_async_shared()
                weighted = warpgroup_mma(v.permute((1, 0)), operand, weighted * decay)
                give_back(ring, step)
                step += 1

            total = gl.maximum(gl.sum(totals, 0), 1e-30)
            weighted *= (1.0 / total)[None, :]
            part = claim_part(split_seqs, seq, num_parts, is_first)
            if num_parts == 0:
                gl.store(out + first_row + offsets, weighted, live[None, :])
            else:
                part_row = part * SHAPE.heads + first_head
                gl.store(parts + part_row * WIDTH + offsets, weighted, live[None, :])
                gl.store(part_lse + part_row + columns, largest + gl.log2(total), live)


@gluon.jit(do_not_specialize=["num_seqs"])
def hopper_decode_kernel(
    q: gl.tensor, k_pool: gl.tensor, v_pool: gl.tensor, out: gl.tensor, scale: gl.tensor,
    table: gl.tensor, table_stride: gl.tensor, rows: gl.tensor, lengths: gl.tensor,
    num_seqs: gl.tensor, merges: gl.tensor,
    parts: gl.tensor, part_lse: gl.tensor, split_seqs: gl.tensor,
    SHAPE: gl.constexpr, SEQS: gl.constexpr, COLUMNS: gl.constexpr, BESIDE_PREFILL: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    """After the prefill kernel, this one runs beside it, on the SMs that it leaves free.

    That kernel lets this one start only once their inputs are complete. The wait then moves to
    the end, so that the merge finds both finished.
    """
    let_next_kernel_start(OVERLAP)
    seqs = gl.arange(0, SEQS, gl.BlockedLayout([(SEQS + 127) // 128], [32], [4], [0]))
    cursor, run = find_run(lengths, merges, seqs, num_seqs, SHAPE, SLOTS)
    ring = new_ring(k_pool, SHAPE.key_dim, STAGES, 1)
    wait_for_previous_kernel(OVERLAP and not BESIDE_PREFILL)
    work, results = (ring, cursor, run, lengths), (out, parts, part_lse, split_seqs)
    gl.warp_specialize(
        [
            (_consume, (q, scale, work, results, SHAPE, COLUMNS, merges)),
            (_produce, (k_pool, v_pool, table, table_stride, rows, work, SHAPE, merges)),
        ],
        [1],  # the producer's warps and registers
        [40],
    )
    wait_for_previous_kernel(OVERLAP and BESIDE_PREFILL)

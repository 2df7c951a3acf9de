"""Decode attention whose reads never pause: a producer warp runs ahead across sequences.

The few queries of a KV head would waste a matmul's 64 rows, so everything is transposed: rows are
keys or value channels, and columns are query heads.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.hopper.pages import SLOTS, fast_tanh, first_slot, locate
from octavo_kernels.attention.softmax import LOG2_E, NO_LOGIT
from octavo_kernels.attention.stream_k import claim_part, find_interval, next_segment, own_queries
from octavo_kernels.fp8 import FP8
from octavo_kernels.language import let_next_kernel_start, prefetch, wait_for_previous_kernel
from octavo_kernels.launching import power_of_two
from octavo_kernels.tma import (
    MATRIX_LAYOUT,
    claim,
    copy_to_shared,
    give_back,
    new_buffers,
    new_ring,
    take,
)

_MANY = gl.constexpr(1 << 20)  # More than a sequence's queries, and far from overflowing.


class Occupancy(NamedTuple):
    programs_per_sm: int
    stages: int  # of a ring
    in_flight: int  # copies. Memory is 1% slower under more requests than it needs
    registers: int


def choose_columns(sizes: PagedGeometry, num_queries: int) -> int:
    """The query heads that a program holds: all of a sequence's, as far as their sums fit."""
    most = {64: 64, 128: 64, 256: 32, 512: 16, 576: 32}[sizes.head_dim]
    return min(max(power_of_two(sizes.group * num_queries), 8), most)


def choose_occupancy(sizes: PagedGeometry, columns: int, beside_prefill: bool) -> Occupancy:
    """Rings leave no room for a further program, or some SMs would get more than their share."""
    wide = columns > 16  # Many queries take registers, and some of the ring's shared memory.
    if sizes.latent:
        return Occupancy(1, 2, 2, 168)
    if sizes.stored_dtype == FP8:
        if sizes.head_dim == 512:
            return Occupancy(1, 3, 3, 240)
        if sizes.head_dim == 256:
            return Occupancy(2, 2, 2, 128) if wide else Occupancy(2, 3, 3, 128)
        return Occupancy(2, 5, 5, 128 if wide else 104)
    if sizes.head_dim == 256:
        return Occupancy(1, 3, 2, 128)
    if sizes.head_dim == 64:
        return Occupancy(2, 5, 5, 128) if wide else Occupancy(2, 6, 6, 80)
    if wide:
        return Occupancy(2, 3, 3, 128) if columns == 32 else Occupancy(2, 2, 2, 128)
    return Occupancy(2, 3, 3, 80) if beside_prefill else Occupancy(1, 4, 2, 80)


@gluon.jit
def _warm_l2(
    memory: gl.tuple, num_runs: gl.tensor, table: gl.tensor, table_stride: gl.tensor,
    rows: gl.tensor, work: gl.tuple, SHAPE: gl.constexpr, merges: gl.tensor,
) -> None:  # fmt: skip
    """Asks for a ring's worth of the first tiles while the previous kernel runs."""
    ring, cursor, interval, decodes = work
    keys = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) * SLOTS
    room = gl.to_tensor(ring[1].shape[0] * SLOTS)
    while (room > 0) & (cursor[1] < interval[1]):
        pages = table + (cursor[0] if rows is None else gl.load(rows + cursor[0])) * table_stride
        cursor, segment = next_segment(cursor, interval, decodes, merges, SHAPE, SLOTS)
        low = segment[0] // SLOTS * SLOTS
        starts, end = low + keys, gl.minimum(segment[1], low + room)
        runs = locate(pages, gl.program_id(0), starts, (low, end), SHAPE)[0]
        in_pool = (runs >= 0) & (runs < num_runs)  # the table may not be written yet
        sizes = gl.where(in_pool, gl.minimum(end - starts, SLOTS), 0) * SHAPE.k_slot
        offsets = runs.to(gl.int64) * (SLOTS * SHAPE.k_slot)
        prefetch(memory[0] + offsets, sizes)
        if not SHAPE.tail:
            prefetch(memory[1] + offsets, sizes)
        room -= gl.maximum(end - low, 0)


@gluon.jit
def _run_in(buffers: gl.tensor, stage: gl.tensor) -> gl.tensor:
    return buffers.index(stage).reshape([SLOTS, buffers.shape[3]])


@gluon.jit
def _produce(
    k_pool: gl.tensor, v_pool: gl.tensor, table: gl.tensor, table_stride: gl.tensor,
    rows: gl.tensor, work: gl.tuple, SHAPE: gl.constexpr, IN_FLIGHT: gl.constexpr,
    merges: gl.tensor,
) -> None:  # fmt: skip
    ring, cursor, interval, decodes = work
    step = 0
    while cursor[1] < interval[1]:
        pages = table + (cursor[0] if rows is None else gl.load(rows + cursor[0])) * table_stride
        cursor, segment = next_segment(cursor, interval, decodes, merges, SHAPE, SLOTS)
        low, high = segment[0], segment[1]
        for start in range(low // SLOTS * SLOTS, gl.where(low < high, high, 0), SLOTS):
            pool_run, slot = locate(pages, gl.program_id(0), start, (low, high), SHAPE)
            corner = pool_run, slot, 0
            if ring[1].shape[0] > IN_FLIGHT and step >= ring[1].shape[0]:  # the first are in L2
                take(ring, step - IN_FLIGHT)
            stage, arrival = claim(ring, step, k_pool.block_type.nbytes + v_pool.block_type.nbytes)
            copy_to_shared(k_pool, corner, arrival, ring[0][0].index(stage))
            copy_to_shared(v_pool, corner, arrival, ring[0][1].index(stage))
            step += 1


@gluon.jit
def _operand(
    tile: gl.tensor, PRODUCTS: gl.constexpr, AXIS: gl.constexpr, PAIRED: gl.constexpr
) -> gl.tensor:
    """A tile as a matmul takes it. FP8 pairs are widened along AXIS: even channels, then odd."""
    if PAIRED:
        LAYOUT: gl.constexpr = gl.DotOperandLayout(0, PRODUCTS, 2)
        even, odd = gl.inline_asm_elementwise(
            """{ .reg .b32 sorted; .reg .b16 low, high;
            prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {low, high}, sorted;
            cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }""",
            "=r,=r,r", [tile.load(LAYOUT)], (gl.float16, gl.float16), is_pure=True, pack=2,
        )  # fmt: skip
        if AXIS == 0:
            joined = gl.join(even, odd).permute(2, 0, 1).reshape([2 * tile.shape[0], SLOTS])
        else:
            joined = gl.join(even, odd).permute(0, 2, 1).reshape([SLOTS, 2 * tile.shape[1]])
        return gl.convert_layout(joined, LAYOUT, assert_trivial=True)
    else:
        return tile


@gluon.jit
def _channels(WIDTH: gl.constexpr, LAYOUT: gl.constexpr, PAIRED: gl.constexpr) -> gl.tensor:
    """In the order of `_operand`."""
    places = gl.arange(0, WIDTH, LAYOUT)
    return places % (WIDTH // 2) * 2 + places // (WIDTH // 2) if PAIRED else places


@gluon.jit
def _fetch_queries(
    first: gl.tensor, num_queries: gl.tensor,
    SHAPE: gl.constexpr, COLUMNS: gl.constexpr, WIDTH: gl.constexpr, PAIRED: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    LANES: gl.constexpr = min(WIDTH // 8, 32)
    LOADS: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [4, 1], [1, 0])
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(1, LOADS))
    offsets, heads, live = own_queries(columns, num_queries, SHAPE)
    channels = _channels(WIDTH, gl.SliceLayout(0, LOADS), PAIRED)[None, :]
    starts = (offsets * SHAPE.heads + heads) * (SHAPE.key_dim + SHAPE.tail)
    return gl.load(first + (starts[:, None] + channels), live[:, None], 0.0)


@gluon.jit
def _hide(
    logits: gl.tensor, start: gl.tensor, keys: gl.tuple, position: gl.tensor, SHAPE: gl.constexpr
) -> gl.tensor:
    """Keep each key of the run at `start` for the range of columns whose queries see it.

    `position` is that of the sequence's first query.
    """
    LAYOUT: gl.constexpr = logits.type.layout
    COLUMNS: gl.constexpr = logits.shape[1]
    slots = gl.arange(0, SLOTS, gl.SliceLayout(1, LAYOUT))[:, None] + first_slot(start, keys, SHAPE)
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    ahead, skipped = start + slots - position, gl.program_id(2) * COLUMNS
    lowest = gl.maximum(ahead, 0) * SHAPE.group - skipped
    visible = columns >= gl.where((slots >= 0) & (slots < SLOTS), lowest, COLUMNS)
    if SHAPE.window:
        visible &= columns < gl.minimum(ahead + SHAPE.window, _MANY) * SHAPE.group - skipped
    return gl.where(visible, logits, float("-inf"))


@gluon.jit
def _attend_segment(
    queries: gl.tuple, scale: gl.tensor, ring: gl.tuple, step: gl.tensor,
    segment: gl.tuple, shared_weights: gl.tensor,
    SHAPE: gl.constexpr, PRODUCTS: gl.constexpr, PAIRED: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    COLUMNS: gl.constexpr = shared_weights.shape[0]
    low, high, position = segment
    weighted = gl.zeros([SHAPE.key_dim, COLUMNS], gl.float32, PRODUCTS)
    totals = gl.zeros([SLOTS, COLUMNS], gl.float32, PRODUCTS)
    largest = gl.full([COLUMNS], NO_LOGIT, gl.float32, gl.SliceLayout(0, PRODUCTS))
    for start in range(low // SLOTS * SLOTS, high, SLOTS):
        stage = take(ring, step)
        k, second = _run_in(ring[0][0], stage), _run_in(ring[0][1], stage)
        unused = gl.zeros([SLOTS, COLUMNS], gl.float32, PRODUCTS)
        keys = _operand(k, PRODUCTS, 1, PAIRED)
        logits = warpgroup_mma(keys, queries[0].permute((1, 0)), unused, use_acc=False)
        if SHAPE.tail:
            logits = warpgroup_mma(second, queries[1].permute((1, 0)), logits)
        values = _operand((k if SHAPE.tail else second).permute((1, 0)), PRODUCTS, 0, PAIRED)
        logits *= scale
        if SHAPE.soft_cap > 0:
            logits = fast_tanh(logits * (1.0 / SHAPE.soft_cap)) * SHAPE.soft_cap
        logits = _hide(logits, start, (low, high), position, SHAPE)
        new_largest = gl.maximum(largest, gl.max(logits, 0))
        weights = gl.exp2(logits - new_largest[None, :])
        decay = gl.exp2(largest - new_largest)[None, :]
        totals, largest = totals * decay + weights, new_largest
        operand = shared_weights.permute((1, 0))
        operand.store(weights.to(operand.dtype))
        fence_async_shared()
        weighted = warpgroup_mma(values, operand, weighted * decay)
        give_back(ring, step)
        step += 1
    return (weighted, gl.sum(totals, 0), largest), step


@gluon.jit
def _store_result(
    sums: gl.tuple, results: gl.tuple, target: gl.tuple, num_queries: gl.tensor,
    value_scale: gl.tensor, sinks: gl.tensor, SHAPE: gl.constexpr, PAIRED: gl.constexpr,
) -> None:  # fmt: skip
    weighted, total, largest = sums
    out, parts, part_lse, split_seqs = results
    seq, num_parts, is_first = target
    WIDTH: gl.constexpr = SHAPE.key_dim
    columns = gl.arange(0, weighted.shape[1], total.type.layout)
    offsets, heads, live = own_queries(columns, num_queries, SHAPE)
    rows = offsets * SHAPE.heads + heads
    channels = _channels(WIDTH, gl.SliceLayout(1, weighted.type.layout), PAIRED)
    cells = rows[None, :] * WIDTH + channels[:, None]
    if sinks is not None:
        sink = gl.load(sinks + heads, live, 0.0)
        total += gl.where(num_parts == 0, gl.exp2(sink * LOG2_E - largest), 0.0)
    total = gl.maximum(total, 1e-30)
    weighted *= (value_scale / total)[None, :]
    part = claim_part(split_seqs, seq, num_parts, is_first)
    if num_parts == 0:
        gl.store(out + seq * num_queries * (SHAPE.heads * WIDTH) + cells, weighted, live[None, :])
    else:
        first_row = part * num_queries * SHAPE.heads
        gl.store(parts + first_row * WIDTH + cells, weighted, live[None, :])
        gl.store(part_lse + first_row + rows, largest + gl.log2(total), live)


@gluon.jit
def _consume(
    q: gl.tensor, scale: gl.tensor, work: gl.tuple, results: gl.tuple,
    SHAPE: gl.constexpr, COLUMNS: gl.constexpr,
    merges: gl.tensor, sinks: gl.tensor, kv_scales: gl.tensor,
) -> None:  # fmt: skip
    ring, cursor, interval, decodes = work
    lengths, num_queries = decodes
    WIDTH: gl.constexpr = SHAPE.key_dim
    DTYPE: gl.constexpr = ring[0][0].dtype
    PAIRED: gl.constexpr = ring[0][0].shape[3] < WIDTH
    PRODUCTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    queries = gl.allocate_shared_memory(DTYPE, [COLUMNS, WIDTH], MATRIX_LAYOUT)
    tails = queries
    if SHAPE.tail:
        tails = gl.allocate_shared_memory(DTYPE, [COLUMNS, SHAPE.tail], MATRIX_LAYOUT)
    shared_weights = gl.allocate_shared_memory(DTYPE, [COLUMNS, SLOTS], MATRIX_LAYOUT)
    value_scale = 1.0
    if kv_scales is not None:
        scale, value_scale = scale * gl.load(kv_scales), gl.load(kv_scales + 1)

    step = 0
    while cursor[1] < interval[1]:
        seq = cursor[0]
        first = q + seq * num_queries * (SHAPE.heads * (WIDTH + SHAPE.tail))
        fetched = _fetch_queries(first, num_queries, SHAPE, COLUMNS, WIDTH, PAIRED)
        position = gl.load(lengths + seq) - num_queries
        cursor, segment = next_segment(cursor, interval, decodes, merges, SHAPE, SLOTS)
        low, high, num_parts, is_first = segment
        if low < high:
            if SHAPE.tail:
                first += WIDTH
                tails.store(_fetch_queries(first, num_queries, SHAPE, COLUMNS, SHAPE.tail, PAIRED))
            queries.store(fetched.to(DTYPE))
            fence_async_shared()
            operands, keys = (queries, tails), (low, high, position)
            sums, step = _attend_segment(
                operands, scale, ring, step, keys, shared_weights, SHAPE, PRODUCTS, PAIRED
            )
            target = seq, num_parts, is_first
            _store_result(sums, results, target, num_queries, value_scale, sinks, SHAPE, PAIRED)


@gluon.jit(do_not_specialize=["num_seqs"])
def hopper_decode_kernel(
    q: gl.tensor, k_pool: gl.tensor, v_pool: gl.tensor, out: gl.tensor, scale: gl.tensor,
    sinks: gl.tensor, slopes: gl.tensor, kv_scales: gl.tensor,
    table: gl.tensor, table_stride: gl.tensor, rows: gl.tensor, lengths: gl.tensor,
    num_seqs: gl.tensor, num_queries: gl.tensor, merges: gl.tensor,
    parts: gl.tensor, part_lse: gl.tensor, split_seqs: gl.tensor,
    k_memory: gl.tensor, v_memory: gl.tensor,
    SHAPE: gl.constexpr, SEQS: gl.constexpr, COLUMNS: gl.constexpr, STAGES: gl.constexpr,
    IN_FLIGHT: gl.constexpr, BESIDE_PREFILL: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """After the prefill kernel, this one runs beside it, on the SMs that it leaves free.

    That kernel lets this one start only once their inputs are complete. The wait then moves to
    the end, so that the merge finds both finished. Only one program waits, a late one: any other
    would keep its place on an SM from those that have not started.
    """
    let_next_kernel_start(PDL)
    seqs = gl.arange(0, SEQS, gl.BlockedLayout([(SEQS + 127) // 128], [32], [4], [0]))
    decodes = lengths, num_queries
    cursor, interval = find_interval(decodes, merges, seqs, num_seqs, SHAPE, SLOTS)
    ring = new_ring((new_buffers(k_pool, STAGES), new_buffers(v_pool, STAGES)), STAGES, 1, 1)
    work, results = (ring, cursor, interval, decodes), (out, parts, part_lse, split_seqs)
    if PDL and not BESIDE_PREFILL:
        memory = k_memory, v_memory  # the pools again, as plain pointers
        _warm_l2(memory, k_pool.shape[0], table, table_stride, rows, work, SHAPE, merges)
    wait_for_previous_kernel(PDL and not BESIDE_PREFILL)
    gl.warp_specialize(
        [
            (_consume, (q, scale, work, results, SHAPE, COLUMNS, merges, sinks, kv_scales)),
            (_produce, (k_pool, v_pool, table, table_stride, rows, work, SHAPE, IN_FLIGHT, merges)),
        ],
        [1],  # the producer's warps and registers
        [40],
    )
    if (gl.program_id(0) == 0) & (gl.program_id(1) == gl.num_programs(1) - 1):
        wait_for_previous_kernel(PDL and BESIDE_PREFILL)

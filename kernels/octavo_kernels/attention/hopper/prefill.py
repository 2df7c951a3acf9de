"""Prefill attention in which one warpgroup's softmax overlaps the other's matmuls.

One program stays on each SM. A producer streams keys and values to two or three consumer
warpgroups, which own 64 query rows each. A consumer starts this step's scores and the last step's
values together, and computes its softmax while another one multiplies.

The sums for a head of 512 would not fit in one consumer's registers. There two have the same
rows and half of the channels each, and they add up their logits through shared memory.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from octavo_kernels.attention.hopper.pages import SLOTS, fast_tanh, first_slot
from octavo_kernels.attention.hopper.prefill_feed import (
    add_other_slice,
    new_rings,
    produce,
    take_matrix,
)
from octavo_kernels.attention.hopper.prefill_tiling import ROWS, find_item, step_starts
from octavo_kernels.attention.prefill import load_tile
from octavo_kernels.attention.softmax import LOG2_E, NO_LOGIT
from octavo_kernels.language import let_next_kernel_start, wait_for_previous_kernel
from octavo_kernels.tma import MATRIX_LAYOUT, give_back, new_ring

_TOKEN_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_SWAPPED_LOGITS = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))


@gluon.constexpr_function
def _products(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _tokens_and_heads(
    item: gl.tuple, LAYOUT: gl.constexpr, SHAPE: gl.constexpr, FIRST_ROW: gl.constexpr
) -> gl.tuple:
    rows = FIRST_ROW + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows // SHAPE.group, item[0] * SHAPE.group + rows % SHAPE.group


@gluon.jit
def _token_rows(
    base: gl.tensor, item: gl.tuple,
    SHAPE: gl.constexpr, TILING: gl.constexpr, FIRST_ROW: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Pointers to a consumer's rows of the queries or the output, and which of them are live."""
    tile = load_tile(item[1], 0, SHAPE)
    tokens, heads = _tokens_and_heads(item, _TOKEN_ROWS, SHAPE, FIRST_ROW)
    channels = gl.arange(0, TILING.channels, gl.SliceLayout(0, _TOKEN_ROWS))
    base += tile[0].to(gl.int64) * (SHAPE.heads * SHAPE.key_dim)
    rows = base + (tokens * SHAPE.heads + heads) * SHAPE.key_dim
    return rows[:, None] + channels[None, :], ((tokens < tile[1]) & item[2])[:, None]


@gluon.jit
def _start_scores(queries: gl.tensor, rings: gl.tuple, index: gl.tensor) -> gl.tensor:
    keys = take_matrix(rings[0], index)
    KEYS: gl.constexpr = keys.shape[0]
    unused = gl.zeros([ROWS, KEYS], gl.float32, _products(KEYS))
    return warpgroup_mma(queries, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _finish_scores(
    logits: gl.tensor, rings: gl.tuple, index: gl.tensor, scale: gl.tensor,
    SHAPE: gl.constexpr, TILING: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """A step's logits, which still lack their factor: the scale, or else the soft cap."""
    give_back(rings[0], index)
    if TILING.slices > 1:
        logits = add_other_slice(logits, rings[2], index)
    if SHAPE.soft_cap > 0:
        logits = fast_tanh(logits * (scale / SHAPE.soft_cap))
    return logits


@gluon.jit
def _hide(logits: gl.tensor, view: gl.tuple, start: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """`view` is the rows' positions and the tile's keys. Slots are counted within each run."""
    positions, keys = view
    columns = gl.arange(0, logits.shape[1], gl.SliceLayout(0, logits.type.layout))[None, :]
    start += columns & SLOTS
    lowest, highest = 0, positions[:, None] - start
    if SHAPE.window:
        lowest, highest = gl.maximum(highest - SHAPE.window + 1, 0), gl.minimum(highest, SLOTS - 1)
    # Without the bits that its lane gives it, a column is a constant, and needs no register.
    above = first_slot(start, keys, SHAPE) + (columns & 6) - lowest + (columns & (SLOTS - 7))
    visible = above.to(gl.uint32) < gl.maximum(highest - lowest + 1, 0).to(gl.uint32)
    return gl.where(visible, logits, float("-inf"))


@gluon.jit
def _pinned(x: gl.tensor) -> gl.tensor:
    """Computed here. Moved down among the matmuls, it would leave them too few registers."""
    PACK: gl.constexpr = 32 // x.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise("", "=r,0", [x], x.dtype, is_pure=False, pack=PACK)


@gluon.jit
def _by_row(values: gl.tensor, weighted: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, weighted.type.layout))


@gluon.jit
def _weigh(
    scores: gl.tuple, sums: gl.tuple, scale: gl.tensor, DTYPE: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tuple:
    """`softmax.weigh`: a step's weights, and the sums to add them to."""
    logits, top = scores
    weighted, total, largest = sums
    factor = SHAPE.soft_cap if SHAPE.soft_cap > 0 else scale
    new_largest = gl.maximum(largest, top * factor)
    weights = gl.exp2(logits * factor - new_largest[:, None])
    decay = gl.exp2(largest - new_largest)
    total = total * decay + gl.sum(weights, 1)
    operand = gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, weighted.type.layout, 2))
    weighted *= _by_row(decay, weighted)[:, None]
    return _pinned(operand), _pinned(weighted), total, new_largest


@gluon.jit
def _run_steps(
    state: gl.tuple, inputs: gl.tuple, stop: gl.tensor,
    SHAPE: gl.constexpr, TILING: gl.constexpr, MASKED: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Go on down to key `stop`. The state's logits, and each row's largest, wait to be weighed.

    Carrying their 16-bit weights instead would unpack and pack them again in every step.
    """
    scores, sums, start, index = state
    queries, view, scale, rings = inputs
    while start > stop:
        weights, weighted, total, largest = _weigh(scores, sums, scale, queries.dtype, SHAPE)
        start -= TILING.keys
        scoring = _start_scores(queries, rings, index + TILING.slices)
        summing = warpgroup_mma(weights, take_matrix(rings[1], index), weighted, is_async=True)
        logits = warpgroup_mma_wait(1, deps=(scoring,))
        logits = _finish_scores(logits, rings, index + TILING.slices, scale, SHAPE, TILING)
        if MASKED:
            logits = _hide(logits, view, start, SHAPE)
        scores = logits, gl.max(logits, 1)
        sums = warpgroup_mma_wait(0, deps=(summing, weights))[0], total, largest
        give_back(rings[1], index)
        index += TILING.slices
    return scores, sums, start, index


@gluon.jit
def _attend_tile(
    queries: gl.tensor, scale: gl.tensor, rings: gl.tuple, index: gl.tensor, item: gl.tuple,
    SHAPE: gl.constexpr, TILING: gl.constexpr, FIRST_ROW: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """All of an item but the product with its last step's values, which are at the new index."""
    SCORES: gl.constexpr = _products(TILING.keys)
    _, num_tokens, _, position, first_key, end_key, _, _ = load_tile(item[1], 0, SHAPE)
    view = position + _tokens_and_heads(item, SCORES, SHAPE, FIRST_ROW)[0], (first_key, end_key)
    start, lowest = step_starts(first_key, end_key, TILING.keys)
    logits = warpgroup_mma_wait(0, deps=(_start_scores(queries, rings, index),))
    logits = _hide(_finish_scores(logits, rings, index, scale, SHAPE, TILING), view, start, SHAPE)
    total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    weighted = gl.zeros([ROWS, TILING.channels], gl.float32, _products(TILING.channels))
    state = (logits, gl.max(logits, 1)), (weighted, total, total + NO_LOGIT), start, index

    # Only the steps at the diagonal and at the far end of a window need a mask.
    inputs = queries, view, scale, rings
    state = _run_steps(state, inputs, gl.maximum(position + 1, lowest), SHAPE, TILING, True)
    if SHAPE.window:
        stop = gl.maximum(position + num_tokens - SHAPE.window + TILING.keys - 1, lowest)
        state = _run_steps(state, inputs, stop, SHAPE, TILING, False)
    state = _run_steps(state, inputs, lowest, SHAPE, TILING, SHAPE.window > 0)
    return _weigh(state[0], state[1], scale, queries.dtype, SHAPE), state[3]


@gluon.jit
def _store_result(
    sums: gl.tuple, results: gl.tuple, room: gl.tensor, item: gl.tuple, sinks: gl.tensor,
    SHAPE: gl.constexpr, TILING: gl.constexpr, FIRST_ROW: gl.constexpr,
) -> None:  # fmt: skip
    """The output is rearranged in `room`, so that it is written by whole rows."""
    weighted, total, largest = sums
    out, parts, part_lse, value_scale = results
    OUTPUT: gl.constexpr = weighted.type.layout
    DTYPE: gl.constexpr = out.dtype.element_ty
    _, num_tokens, _, _, _, _, part, part_stride = load_tile(item[1], 0, SHAPE)
    tokens, heads = _tokens_and_heads(item, OUTPUT, SHAPE, FIRST_ROW)
    total, largest = _by_row(total, weighted), _by_row(largest, weighted)
    if sinks is not None:
        total += gl.where(part < 0, gl.exp2(gl.load(sinks + heads) * LOG2_E - largest), 0.0)
    total = gl.maximum(total, 1e-30)
    weighted *= (value_scale / total)[:, None]
    if part < 0:
        pointers, live = _token_rows(out, item, SHAPE, TILING, FIRST_ROW)
        room.store(weighted.to(DTYPE).to(room.dtype, bitcast=True))
        gl.store(pointers, room.load(_TOKEN_ROWS).to(DTYPE, bitcast=True), live)
    else:
        part_rows, kept = (part + tokens * part_stride) * SHAPE.heads + heads, tokens < num_tokens
        channels = gl.arange(0, TILING.channels, gl.SliceLayout(0, OUTPUT))[None, :]
        gl.store(parts + part_rows[:, None] * SHAPE.key_dim + channels, weighted, kept[:, None])
        gl.store(part_lse + part_rows, largest + gl.log2(total), kept)


@gluon.jit
def _consume(
    shared: gl.tuple, sinks: gl.tensor, kv_scales: gl.tensor,
    SHAPE: gl.constexpr, TILING: gl.constexpr, CONSUMER: gl.constexpr,
) -> None:  # fmt: skip
    q, scale, out, parts, part_lse, rings, work = shared
    FIRST_ROW: gl.constexpr = CONSUMER // TILING.slices * ROWS
    SLICE: gl.constexpr = CONSUMER % TILING.slices
    value_scale = 1.0
    if kv_scales is not None:
        scale, value_scale = scale * gl.load(kv_scales), gl.load(kv_scales + 1)
    q += SLICE * TILING.channels
    results = out + SLICE * TILING.channels, parts + SLICE * TILING.channels, part_lse, value_scale
    queries = gl.allocate_shared_memory(rings[0][0].dtype, [ROWS, TILING.channels], MATRIX_LAYOUT)
    round_index, index = 0, gl.to_tensor(SLICE)  # The index counts the rings' stages.
    item = find_item(round_index, work, SHAPE)
    pointers, live = _token_rows(q, item, SHAPE, TILING, FIRST_ROW)
    queries.store(gl.load(pointers, live, 0.0).to(queries.dtype))
    while item[2]:
        fence_async_shared()
        last, index = _attend_tile(queries, scale, rings, index, item, SHAPE, TILING, FIRST_ROW)
        weights, weighted, total, largest = last
        summing = warpgroup_mma(weights, take_matrix(rings[1], index), weighted, is_async=True)
        round_index += 1
        next_item = find_item(round_index, work, SHAPE)
        pointers, live = _token_rows(q, next_item, SHAPE, TILING, FIRST_ROW)
        fetched = gl.load(pointers, live, 0.0)
        sums = warpgroup_mma_wait(0, deps=(summing, weights))[0], total, largest
        give_back(rings[1], index)
        index += TILING.slices
        _store_result(sums, results, queries, item, sinks, SHAPE, TILING, FIRST_ROW)
        queries.store(fetched.to(queries.dtype))
        item = next_item


@gluon.jit
def hopper_prefill_kernel(
    q: gl.tensor, k_pool: gl.tensor, v_pool: gl.tensor, out: gl.tensor, scale: gl.tensor,
    sinks: gl.tensor, slopes: gl.tensor, kv_scales: gl.tensor,
    table: gl.tensor, table_stride: gl.tensor, counts: gl.tensor, tiles: gl.tensor,
    parts: gl.tensor, part_lse: gl.tensor,
    SHAPE: gl.constexpr, TILING: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = gl.float16 if TILING.fp8_stages else k_pool.dtype
    READERS: gl.constexpr = TILING.consumers // TILING.slices
    rings = new_rings(DTYPE, TILING.key_stages, TILING.value_stages, READERS, TILING)
    copied = rings
    if TILING.fp8_stages:
        copied = new_rings(k_pool.dtype, TILING.fp8_stages, TILING.fp8_stages, 1, TILING)
    if TILING.slices > 1:
        swapped = gl.allocate_shared_memory(gl.float32, [2, ROWS, TILING.keys], _SWAPPED_LOGITS)
        rings = rings[0], rings[1], new_ring(swapped, 2, 1, 1)
    work = tiles, gl.load(counts)
    wait_for_previous_kernel(PDL)
    let_next_kernel_start(PDL)  # after the wait: the decode kernel relies on that
    if gl.program_id(0) >= work[1] * (SHAPE.heads // SHAPE.group):
        return

    shared = q, scale, out, parts, part_lse, rings, work
    keys, values = (k_pool, copied[0], rings[0]), (v_pool, copied[1], rings[1])
    # Each list of roles is followed by the warps and the registers of all but the first.
    if TILING.fp8_stages and TILING.consumers == 3:
        gl.warp_specialize(
            [
                (_consume, (shared, sinks, kv_scales, SHAPE, TILING, gl.constexpr(0))),
                (_consume, (shared, sinks, kv_scales, SHAPE, TILING, gl.constexpr(1))),
                (_consume, (shared, sinks, kv_scales, SHAPE, TILING, gl.constexpr(2))),
                (produce, ((keys,), table, table_stride, work, SHAPE, TILING)),
                (produce, ((values,), table, table_stride, work, SHAPE, TILING)),
            ],
            [4, 4, 2, 2], [160, 160, 32, 32],
        )  # fmt: skip
    elif TILING.fp8_stages:
        gl.warp_specialize(
            [
                (_consume, (shared, sinks, kv_scales, SHAPE, TILING, gl.constexpr(0))),
                (_consume, (shared, sinks, kv_scales, SHAPE, TILING, gl.constexpr(1))),
                (produce, ((keys,), table, table_stride, work, SHAPE, TILING)),
                (produce, ((values,), table, table_stride, work, SHAPE, TILING)),
            ],
            [4, 2, 2], [224, 56, 56],
        )  # fmt: skip
    elif TILING.consumers == 3:
        gl.warp_specialize(
            [
                (_consume, (shared, sinks, kv_scales, SHAPE, TILING, gl.constexpr(0))),
                (_consume, (shared, sinks, kv_scales, SHAPE, TILING, gl.constexpr(1))),
                (_consume, (shared, sinks, kv_scales, SHAPE, TILING, gl.constexpr(2))),
                (produce, ((keys, values), table, table_stride, work, SHAPE, TILING)),
            ],
            [4, 4, 1], [160, 160, 32],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_consume, (shared, sinks, kv_scales, SHAPE, TILING, gl.constexpr(0))),
                (_consume, (shared, sinks, kv_scales, SHAPE, TILING, gl.constexpr(1))),
                (produce, ((keys, values), table, table_stride, work, SHAPE, TILING)),
            ],
            [4, 1], [240, 24],
        )  # fmt: skip

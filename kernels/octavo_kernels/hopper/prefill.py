"""Prefill attention in which one warpgroup's softmax overlaps the other's matmuls.

One program stays on each SM and takes (tile, KV head) items of a plan. A producer warp streams
128 keys a step, the last keys first, so that only an item's first steps need a mask. Two consumer
warpgroups own 64 query rows each. A consumer starts this step's scores and the last step's values
together, and computes its softmax while the other one multiplies.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from octavo_kernels.attention.plan import TILE_FIELDS
from octavo_kernels.attention.prefill import load_tile
from octavo_kernels.attention.softmax import LOG2_E, NO_LOGIT
from octavo_kernels.hopper.pages import RUN_SLOTS, SLOTS, locate, num_zero_rows
from octavo_kernels.language import let_next_kernel_start, wait_for_previous_kernel
from octavo_kernels.tma import (
    MATRIX_LAYOUT,
    claim,
    copy_to_shared,
    give_back,
    new_ring,
    take,
)

ROWS, STEP_KEYS = gl.constexpr(64), gl.constexpr(2 * RUN_SLOTS)
STAGES, CONSUMERS = gl.constexpr(3), gl.constexpr(2)
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * RUN_SLOTS, 16]))


@gluon.jit
def _item(round_index: gl.tensor, work: gl.tuple, SHAPE: gl.constexpr) -> gl.tuple:
    """This program's KV head and tile in a round, and whether there is still such a tile.

    Tiles are sorted by cost, so dealing them back and forth evens out the programs.
    """
    tiles, num_tiles = work
    KV_HEADS: gl.constexpr = SHAPE.heads // SHAPE.group
    place, count = gl.program_id(0), gl.num_programs(0)
    item = round_index * count + gl.where(round_index % 2 == 0, place, count - 1 - place)
    index = item // KV_HEADS
    return (
        item % KV_HEADS,
        tiles + gl.minimum(index, num_tiles - 1) * TILE_FIELDS,
        index < num_tiles,
    )


@gluon.jit
def _last_step_start(first_key: gl.tensor, end_key: gl.tensor) -> gl.tensor:
    return first_key + gl.maximum(end_key - first_key - 1, 0) // STEP_KEYS * STEP_KEYS


@gluon.jit
def _new_ring(pool: gl.tensor) -> gl.tuple:
    WIDTH: gl.constexpr = pool.block_type.shape[2]
    buffers = gl.allocate_shared_memory(pool.dtype, [STAGES, 1, STEP_KEYS, WIDTH], pool.layout)
    return new_ring(buffers, STAGES, 1, CONSUMERS)


@gluon.jit
def _fill(ring: gl.tuple, step: gl.tensor, pool: gl.tensor, low: gl.tuple, high: gl.tuple) -> None:
    stage, arrival = claim(ring, step, 2 * pool.block_type.nbytes)
    copy_to_shared(pool, low, arrival, ring[0].index(stage).slice(0, SLOTS, 1))
    copy_to_shared(pool, high, arrival, ring[0].index(stage).slice(SLOTS, SLOTS, 1))


@gluon.jit
def _take(ring: gl.tuple, step: gl.tensor) -> gl.tensor:
    buffers = ring[0]
    return buffers.index(take(ring, step)).reshape([STEP_KEYS, buffers.shape[3]])


@gluon.jit
def _produce(
    k_pool: gl.tensor, v_pool: gl.tensor, rings: gl.tuple,
    table: gl.tensor, table_stride: gl.tensor, work: gl.tuple, SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    round_index, step = 0, 0
    kv_head, tile, exists = _item(round_index, work, SHAPE)
    while exists:
        _, _, row, _, first_key, end_key, _, _ = load_tile(tile, 0, SHAPE)
        pages = table + row * table_stride
        for start in range(_last_step_start(first_key, end_key), first_key - 1, -STEP_KEYS):
            low = locate(pages, kv_head, start, end_key, SHAPE)
            high = locate(pages, kv_head, start + SLOTS, end_key, SHAPE)
            _fill(rings[0], step, k_pool, low, high)
            _fill(rings[1], step, v_pool, low, high)
            step += 1
        round_index += 1
        kv_head, tile, exists = _item(round_index, work, SHAPE)


@gluon.jit
def _tokens_and_heads(
    item: gl.tuple, LAYOUT: gl.constexpr, SHAPE: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    rows = CONSUMER * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows // SHAPE.group, item[0] * SHAPE.group + rows % SHAPE.group


@gluon.jit
def _token_rows(
    base: gl.tensor, item: gl.tuple, SHAPE: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """Pointers to a consumer's rows of the queries or the output, and which of them are live."""
    LANES: gl.constexpr = SHAPE.key_dim // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [4, 1], [1, 0])
    tile = load_tile(item[1], 0, SHAPE)
    tokens, heads = _tokens_and_heads(item, LAYOUT, SHAPE, CONSUMER)
    channels = gl.arange(0, SHAPE.key_dim, gl.SliceLayout(0, LAYOUT))
    base += tile[0].to(gl.int64) * (SHAPE.heads * SHAPE.key_dim)
    offsets = ((tokens * SHAPE.heads + heads) * SHAPE.key_dim)[:, None] + channels[None, :]
    return base + offsets, ((tokens < tile[1]) & item[2])[:, None]


@gluon.jit
def _start_scores(queries: gl.tensor, rings: gl.tuple, step: gl.tensor) -> gl.tensor:
    keys, unused = _take(rings[0], step), gl.zeros([ROWS, STEP_KEYS], gl.float32, SCORES)
    return warpgroup_mma(queries, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _hide(
    logits: gl.tensor, positions: gl.tensor, start: gl.tensor, end_key: gl.tensor
) -> gl.tensor:
    columns = gl.arange(0, STEP_KEYS, gl.SliceLayout(0, SCORES))[None, :]
    start += columns & SLOTS
    # Without the bits that its lane gives it, a slot is a constant, and needs no register.
    first, slots = num_zero_rows(start, end_key) - (columns & 6), columns & (SLOTS - 7)
    visible = (slots >= first) & (slots <= positions[:, None] - start + first)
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
def _weigh(scores: gl.tuple, sums: gl.tuple, scale: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    """`softmax.weigh`: a step's weights, and the sums to add them to."""
    logits, top = scores
    weighted, total, largest = sums
    new_largest = gl.maximum(largest, top * scale)
    weights = gl.exp2(logits * scale - new_largest[:, None])
    decay = gl.exp2(largest - new_largest)
    total = total * decay + gl.sum(weights, 1)
    operand = gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, weighted.type.layout, 2))
    weighted *= _by_row(decay, weighted)[:, None]
    return _pinned(operand), _pinned(weighted), total, new_largest


@gluon.jit
def _run_steps(
    state: gl.tuple, queries: gl.tensor, positions: gl.tensor, scale: gl.tensor, rings: gl.tuple,
    stop: gl.tensor, end_key: gl.tensor, MASKED: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Go on down to key `stop`. The state's logits, and each row's largest, wait to be weighed.

    Carrying their 16-bit weights instead would unpack and pack them again in every step.
    """
    scores, sums, start, step = state
    while start > stop:
        weights, weighted, total, largest = _weigh(scores, sums, scale, queries.dtype)
        start -= STEP_KEYS
        step += 1
        scoring = _start_scores(queries, rings, step)
        summing = warpgroup_mma(weights, _take(rings[1], step - 1), weighted, is_async=True)
        logits = warpgroup_mma_wait(1, deps=(scoring,))
        give_back(rings[0], step)
        if MASKED:
            logits = _hide(logits, positions, start, end_key)
        scores = logits, gl.max(logits, 1)
        sums = warpgroup_mma_wait(0, deps=(summing, weights))[0], total, largest
        give_back(rings[1], step - 1)
    return scores, sums, start, step


@gluon.jit
def _consume(
    q: gl.tensor, scale: gl.tensor, results: gl.tuple,
    rings: gl.tuple, work: gl.tuple,
    SHAPE: gl.constexpr, CONSUMER: gl.constexpr, sinks: gl.tensor,
) -> None:  # fmt: skip
    out, parts, part_lse = results
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SHAPE.key_dim, 16])
    queries = gl.allocate_shared_memory(q.dtype.element_ty, [ROWS, SHAPE.key_dim], MATRIX_LAYOUT)
    round_index, step = 0, 0
    item = _item(round_index, work, SHAPE)
    pointers, live = _token_rows(q, item, SHAPE, CONSUMER)
    fetched = gl.load(pointers, live, 0.0)
    while item[2]:
        _, num_tokens, _, position, first_key, end_key, part, part_stride = load_tile(
            item[1], 0, SHAPE
        )
        queries.store(fetched)
        fence_async_shared()
        positions = position + _tokens_and_heads(item, SCORES, SHAPE, CONSUMER)[0]
        start = _last_step_start(first_key, end_key)

        logits = warpgroup_mma_wait(0, deps=(_start_scores(queries, rings, step),))
        give_back(rings[0], step)
        logits = _hide(logits, positions, start, end_key)
        total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
        sums = gl.zeros([ROWS, SHAPE.key_dim], gl.float32, OUTPUT), total, total + NO_LOGIT
        state = (logits, gl.max(logits, 1)), sums, start, step
        seen_by_all = gl.maximum(position + 1, first_key)
        state = _run_steps(state, queries, positions, scale, rings, seen_by_all, end_key, True)
        state = _run_steps(state, queries, positions, scale, rings, first_key, end_key, False)
        scores, sums, _, step = state
        weights, weighted, total, largest = _weigh(scores, sums, scale, queries.dtype)
        summing = warpgroup_mma(weights, _take(rings[1], step), weighted, is_async=True)

        round_index += 1
        next_item = _item(round_index, work, SHAPE)
        pointers, live = _token_rows(q, next_item, SHAPE, CONSUMER)
        fetched = gl.load(pointers, live, 0.0)
        weighted, _ = warpgroup_mma_wait(0, deps=(summing, weights))
        give_back(rings[1], step)
        step += 1

        if sinks is not None:
            sink = gl.load(sinks + _tokens_and_heads(item, SCORES, SHAPE, CONSUMER)[1])
            total += gl.where(part < 0, gl.exp2(sink * LOG2_E - largest), 0.0)
        total = gl.maximum(_by_row(total, weighted), 1e-30)
        weighted *= (1.0 / total)[:, None]
        if part < 0:
            pointers, live = _token_rows(out, item, SHAPE, CONSUMER)
            queries.store(weighted.to(queries.dtype))  # there is no other room to rearrange it in
            gl.store(pointers, queries.load(pointers.type.layout), live)
        else:
            tokens, heads = _tokens_and_heads(item, OUTPUT, SHAPE, CONSUMER)
            part_rows, kept = (
                (part + tokens * part_stride) * SHAPE.heads + heads,
                tokens < num_tokens,
            )
            channels = gl.arange(0, SHAPE.key_dim, gl.SliceLayout(0, OUTPUT))[None, :]
            gl.store(parts + part_rows[:, None] * SHAPE.key_dim + channels, weighted, kept[:, None])
            gl.store(part_lse + part_rows, _by_row(largest, weighted) + gl.log2(total), kept)
        item = next_item


@gluon.jit
def hopper_prefill_kernel(
    q: gl.tensor, k_pool: gl.tensor, v_pool: gl.tensor, out: gl.tensor, scale: gl.tensor,
    sinks: gl.tensor, slopes: gl.tensor, kv_scales: gl.tensor,
    table: gl.tensor, table_stride: gl.tensor, counts: gl.tensor, tiles: gl.tensor,
    parts: gl.tensor, part_lse: gl.tensor,
    SHAPE: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    rings = _new_ring(k_pool), _new_ring(v_pool)
    work = tiles, gl.load(counts)
    wait_for_previous_kernel(PDL)
    let_next_kernel_start(PDL)  # after the wait: the decode kernel relies on that
    results = out, parts, part_lse
    if gl.program_id(0) < work[1] * (SHAPE.heads // SHAPE.group):
        gl.warp_specialize(
            [
                (_consume, (q, scale, results, rings, work, SHAPE, gl.constexpr(0), sinks)),
                (_consume, (q, scale, results, rings, work, SHAPE, gl.constexpr(1), sinks)),
                (_produce, (k_pool, v_pool, rings, table, table_stride, work, SHAPE)),
            ],
            [4, 1],  # warps and registers of all but the first
            [240, 24],
        )  # fmt: skip

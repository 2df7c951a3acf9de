"""Prefill attention in which one warpgroup's softmax overlaps the other's matmuls.

One program stays on each SM and takes (tile, KV head) items of a plan. A producer warp streams
128 keys a step, the last keys first, so that only an item's first steps need a mask. Two consumer
warpgroups own 64 query rows each. A consumer starts this step's scores and the last step's values
together, and the two take turns: one computes its softmax while the other multiplies.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from octavo_kernels.attention.plan import TILE_FIELDS
from octavo_kernels.attention.prefill import load_tile
from octavo_kernels.attention.softmax import LOG2_E, NO_LOGIT
from octavo_kernels.hopper.copies import new_barriers
from octavo_kernels.hopper.pages import (
    RUN_SLOTS,
    SLOTS,
    fill,
    give_back,
    locate,
    new_ring,
    num_zero_rows,
    take,
)
from octavo_kernels.language import let_next_kernel_start, wait_for_previous_kernel

ROWS, STEP_KEYS = gl.constexpr(64), gl.constexpr(2 * RUN_SLOTS)
STAGES, CONSUMERS = gl.constexpr(2), gl.constexpr(2)
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, RUN_SLOTS, 16]))


@gluon.jit
def _item(round_index: gl.tensor, work: gl.tuple, SHAPE: gl.constexpr) -> gl.tuple:
    """This program's KV head and tile in a round. Past the last round, the head is out of range.

    Heads come one after another, so that their keys stay in L2. Tiles are sorted by cost, so taking
    them back and forth, and dealing them back and forth, evens out the programs.
    """
    tiles, num_tiles = work
    place, count = gl.program_id(0), gl.num_programs(0)
    item = round_index * count + gl.where(round_index % 2 == 0, place, count - 1 - place)
    kv_head, index = item // num_tiles, item % num_tiles
    is_falling = (_num_kv_heads(SHAPE) - kv_head) % 2 == 1  # the last head ends on its cheapest
    return kv_head, tiles + gl.where(is_falling, index, num_tiles - 1 - index) * TILE_FIELDS


@gluon.jit
def _num_kv_heads(SHAPE: gl.constexpr) -> gl.tensor:
    return gl.to_tensor(SHAPE.heads // SHAPE.group)


@gluon.jit
def _last_step_start(first_key: gl.tensor, end_key: gl.tensor) -> gl.tensor:
    return first_key + gl.maximum(end_key - first_key - 1, 0) // STEP_KEYS * STEP_KEYS


@gluon.jit
def _produce(
    k_pool: gl.tensor, v_pool: gl.tensor, rings: gl.tuple,
    table: gl.tensor, table_stride: gl.tensor, work: gl.tuple, SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    round_index, step = 0, 0
    kv_head, tile = _item(round_index, work, SHAPE)
    while kv_head < _num_kv_heads(SHAPE):
        _, _, row, _, first_key, end_key, _, _ = load_tile(tile, 0, SHAPE)
        pages = table + row * table_stride
        for start in range(_last_step_start(first_key, end_key), first_key - 1, -STEP_KEYS):
            low = locate(pages, kv_head, start, end_key, SHAPE)
            high = locate(pages, kv_head, start + SLOTS, end_key, SHAPE)
            fill(rings[0], step, k_pool, low, k_pool, high)
            fill(rings[1], step, v_pool, low, v_pool, high)
            step += 1
        round_index += 1
        kv_head, tile = _item(round_index, work, SHAPE)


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
    return base + offsets, ((tokens < tile[1]) & (heads < SHAPE.heads))[:, None]


@gluon.jit
def _start_scores(
    queries: gl.tensor, rings: gl.tuple, step: gl.tensor, CONSUMER: gl.constexpr
) -> gl.tuple:
    k_ring, _, turns = rings
    low, high = take(k_ring, step)
    unused = gl.zeros([ROWS, SLOTS], gl.float32, SCORES)
    mbarrier.wait(turns.index(CONSUMER), (step & 1) ^ (1 - CONSUMER))  # consumer 0 goes first
    low = warpgroup_mma(queries, low.permute((1, 0)), unused, use_acc=False, is_async=True)
    high = warpgroup_mma(queries, high.permute((1, 0)), unused, use_acc=False, is_async=True)
    return low, high


@gluon.jit
def _pass_turn(rings: gl.tuple, CONSUMER: gl.constexpr) -> None:
    mbarrier.arrive(rings[2].index(1 - CONSUMER))


@gluon.jit
def _start_values(
    weights: gl.tuple, weighted: gl.tensor, rings: gl.tuple, step: gl.tensor
) -> gl.tensor:
    low, high = take(rings[1], step)
    started = warpgroup_mma(weights[0], low, weighted, is_async=True)
    return warpgroup_mma(weights[1], high, started, is_async=True)


@gluon.jit
def _hide(
    logits: gl.tensor, positions: gl.tensor, start: gl.tensor, end_key: gl.tensor
) -> gl.tensor:
    slots = gl.arange(0, SLOTS, gl.SliceLayout(0, SCORES))[None, :]
    num_zeros = num_zero_rows(start, end_key)
    visible = (slots >= num_zeros) & (slots <= (positions - start + num_zeros)[:, None])
    return gl.where(visible, logits, float("-inf"))


@gluon.jit
def _weigh(
    low: gl.tensor, high: gl.tensor, scale: gl.tensor, total: gl.tensor, largest: gl.tensor
) -> gl.tuple:
    """`softmax.weigh`, for a step's two runs."""
    new_largest = gl.maximum(largest, gl.max(gl.maximum(low, high), 1) * scale)
    low = gl.exp2(low * scale - new_largest[:, None])
    high = gl.exp2(high * scale - new_largest[:, None])
    decay = gl.exp2(largest - new_largest)
    return low, high, decay, total * decay + gl.sum(low + high, 1), new_largest


@gluon.jit
def _operands(
    low: gl.tensor, high: gl.tensor, weighted: gl.tensor, DTYPE: gl.constexpr
) -> gl.tuple:
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, weighted.type.layout, 2)
    return gl.convert_layout(low.to(DTYPE), LAYOUT), gl.convert_layout(high.to(DTYPE), LAYOUT)


@gluon.jit
def _by_row(values: gl.tensor, weighted: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, weighted.type.layout))


@gluon.jit
def _run_steps(
    state: gl.tuple, queries: gl.tensor, positions: gl.tensor, scale: gl.tensor, rings: gl.tuple,
    stop: gl.tensor, end_key: gl.tensor, CONSUMER: gl.constexpr, MASKED: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Go on down to key `stop`. The state's weights still wait to be multiplied by their values."""
    weights, weighted, total, largest, start, step = state
    while start > stop:
        start -= STEP_KEYS
        step += 1
        scores = _start_scores(queries, rings, step, CONSUMER)
        summing = _start_values(weights, weighted, rings, step - 1)
        _pass_turn(rings, CONSUMER)
        low, high = warpgroup_mma_wait(2, deps=scores)
        give_back(rings[0], step)
        if MASKED:
            low = _hide(low, positions, start, end_key)
            high = _hide(high, positions, start + SLOTS, end_key)
        low, high, decay, total, largest = _weigh(low, high, scale, total, largest)
        weighted, _, _ = warpgroup_mma_wait(0, deps=(summing, weights[0], weights[1]))
        give_back(rings[1], step - 1)
        weights = _operands(low, high, weighted, queries.dtype)
        weighted *= _by_row(decay, weighted)[:, None]
    return weights, weighted, total, largest, start, step


@gluon.jit
def _consume(
    q: gl.tensor, scale: gl.tensor, results: gl.tuple,
    rings: gl.tuple, work: gl.tuple,
    SHAPE: gl.constexpr, CONSUMER: gl.constexpr, sinks: gl.tensor,
) -> None:  # fmt: skip
    out, parts, part_lse = results
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SHAPE.key_dim, 16])
    round_index, step = 0, 0
    item = _item(round_index, work, SHAPE)
    pointers, live = _token_rows(q, item, SHAPE, CONSUMER)
    fetched = gl.load(pointers, live, 0.0)
    while item[0] < _num_kv_heads(SHAPE):
        _, num_tokens, _, position, first_key, end_key, part, part_stride = load_tile(
            item[1], 0, SHAPE
        )
        queries = gl.convert_layout(fetched, gl.DotOperandLayout(0, SCORES, 2))
        positions = position + _tokens_and_heads(item, SCORES, SHAPE, CONSUMER)[0]
        start = _last_step_start(first_key, end_key)

        scores = _start_scores(queries, rings, step, CONSUMER)
        _pass_turn(rings, CONSUMER)
        low, high = warpgroup_mma_wait(0, deps=scores)
        give_back(rings[0], step)
        low = _hide(low, positions, start, end_key)
        high = _hide(high, positions, start + SLOTS, end_key)
        total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
        low, high, _, total, largest = _weigh(low, high, scale, total, total + NO_LOGIT)
        weighted = gl.zeros([ROWS, SHAPE.key_dim], gl.float32, OUTPUT)
        state = _operands(low, high, weighted, queries.dtype), weighted, total, largest, start, step
        seen_by_all = gl.maximum(position + 1, first_key)
        state = _run_steps(
            state, queries, positions, scale, rings, seen_by_all, end_key, CONSUMER, True
        )
        state = _run_steps(
            state, queries, positions, scale, rings, first_key, end_key, CONSUMER, False
        )
        weights, weighted, total, largest, _, step = state
        summing = _start_values(weights, weighted, rings, step)

        round_index += 1
        next_item = _item(round_index, work, SHAPE)
        pointers, live = _token_rows(q, next_item, SHAPE, CONSUMER)
        fetched = gl.load(pointers, live, 0.0)
        weighted, _, _ = warpgroup_mma_wait(0, deps=(summing, weights[0], weights[1]))
        give_back(rings[1], step)
        step += 1

        if sinks is not None:
            sink = gl.load(sinks + _tokens_and_heads(item, SCORES, SHAPE, CONSUMER)[1])
            total += gl.where(part < 0, gl.exp2(sink * LOG2_E - largest), 0.0)
        total = gl.maximum(_by_row(total, weighted), 1e-30)
        weighted *= (1.0 / total)[:, None]
        if part < 0:
            pointers, live = _token_rows(out, item, SHAPE, CONSUMER)
            gl.store(
                pointers, gl.convert_layout(weighted.to(queries.dtype), pointers.type.layout), live
            )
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
    SHAPE: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    """`rings` are the keys', the values', and the barriers for the consumers' turns."""
    k_ring = new_ring(k_pool, k_pool, STAGES, CONSUMERS)
    rings = k_ring, new_ring(v_pool, v_pool, STAGES, CONSUMERS), new_barriers(CONSUMERS, 1)
    work = tiles, gl.load(counts)
    wait_for_previous_kernel(OVERLAP)
    let_next_kernel_start(OVERLAP)  # after the wait: the decode kernel relies on that
    results = out, parts, part_lse
    if gl.program_id(0) < work[1] * _num_kv_heads(SHAPE):
        gl.warp_specialize(
            [
                (_consume, (q, scale, results, rings, work, SHAPE, gl.constexpr(0), sinks)),
                (_consume, (q, scale, results, rings, work, SHAPE, gl.constexpr(1), sinks)),
                (_produce, (k_pool, v_pool, rings, table, table_stride, work, SHAPE)),
            ],
            [4, 1],  # warps and registers of all but the first
            [240, 24],
        )  # fmt: skip

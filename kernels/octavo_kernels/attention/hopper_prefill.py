"""Prefill attention for Hopper, in Gluon, where softmax can overlap the matmuls.

One program stays on each SM and takes (tile, KV head) items of a plan. A producer warp streams
keys and values into shared memory by TMA, 64 slots to a copy and two copies to a step, last keys
first. Two consumer warpgroups own 64 query rows each. A consumer starts this step's scores and the
last step's values together and computes the softmax while they run; the two take turns at the
tensor cores.

A copy that would pass the end of the keys starts early instead, outside its 64 slots, where TMA
gives zeros. So a slot that was never written, and may hold NaN, is never read.
"""

from __future__ import annotations

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from octavo_kernels.attention.prefill import load_tile
from octavo_kernels.attention.softmax import NO_LOGIT
from octavo_kernels.language import let_next_kernel_start, wait_for_previous_kernel

_SLOTS = 64
SLOTS, ROWS = gl.constexpr(_SLOTS), gl.constexpr(64)
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _SLOTS, 16]))
_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)
_copy_to_shared = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Triton 3.6


def describe_pool(pool: Tensor) -> TensorDescriptor:
    """A pool that is dense as [pages, KV heads, slots, width], as runs of 64 slots."""
    width = pool.size(3)
    shape = [pool.numel() // (_SLOTS * width), _SLOTS, width]
    return TensorDescriptor(pool, shape, [_SLOTS * width, width, 1], [1, _SLOTS, width], _LAYOUT)


@gluon.jit
def _item(round_index: gl.tensor) -> gl.tensor:
    """Items come costliest first, so dealing them back and forth evens out the programs."""
    place, count = gl.program_id(0), gl.num_programs(0)
    return round_index * count + gl.where(round_index % 2 == 0, place, count - 1 - place)


@gluon.jit
def _last_step_start(first_key: gl.tensor, end_key: gl.tensor) -> gl.tensor:
    return first_key + gl.maximum(end_key - first_key - 1, 0) // (2 * SLOTS) * (2 * SLOTS)


@gluon.jit
def _num_filled(start: gl.tensor, end_key: gl.tensor) -> gl.tensor:
    return gl.minimum(gl.maximum(end_key - start, 0), SLOTS)


@gluon.jit
def _locate(
    pages: gl.tensor, kv_head: gl.tensor, start: gl.tensor, end_key: gl.tensor, SHAPE: gl.constexpr
) -> gl.tuple:
    """The run that holds keys from `start`, and the slot at which to begin its copy."""
    page = gl.load(pages + start // SHAPE.page_size, start < end_key, 0)
    run = (page * (SHAPE.heads // SHAPE.group) + kv_head) * (SHAPE.page_size // SLOTS)
    return run + start % SHAPE.page_size // SLOTS, _num_filled(start, end_key) - SLOTS


@gluon.jit
def _fill(
    pool: gl.tensor, ring: gl.tuple, step: gl.tensor,
    low: gl.tuple, high: gl.tuple,
) -> None:  # fmt: skip
    buffers, filled, emptied = ring
    stage, lap = step % filled.shape[0], step // filled.shape[0]
    mbarrier.wait(emptied.index(stage), (lap & 1) ^ 1)
    mbarrier.expect(filled.index(stage), 2 * pool.block_type.nbytes)
    _copy_to_shared(pool, [low[0], low[1], 0], filled.index(stage), buffers.index(2 * stage))
    _copy_to_shared(pool, [high[0], high[1], 0], filled.index(stage), buffers.index(2 * stage + 1))


@gluon.jit
def _take(ring: gl.tuple, step: gl.tensor) -> gl.tuple:
    buffers, filled, _ = ring
    stage, lap = step % filled.shape[0], step // filled.shape[0]
    mbarrier.wait(filled.index(stage), lap & 1)
    low = buffers.index(2 * stage).reshape([SLOTS, buffers.shape[3]])
    return low, buffers.index(2 * stage + 1).reshape([SLOTS, buffers.shape[3]])


@gluon.jit
def _give_back(ring: gl.tuple, step: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(step % ring[2].shape[0]))


@gluon.jit
def _produce(
    k_pool: gl.tensor, v_pool: gl.tensor, k_ring: gl.tuple, v_ring: gl.tuple,
    table: gl.tensor, table_stride: gl.tensor, tiles: gl.tensor, num_items: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    KV_HEADS: gl.constexpr = SHAPE.heads // SHAPE.group
    round_index, step = 0, 0
    while _item(round_index) < num_items:
        item = _item(round_index)
        _, _, row, _, first_key, end_key, _, _ = load_tile(tiles, item // KV_HEADS, SHAPE)
        pages = table + row * table_stride
        for start in range(_last_step_start(first_key, end_key), first_key - 1, -2 * SLOTS):
            low = _locate(pages, item % KV_HEADS, start, end_key, SHAPE)
            high = _locate(pages, item % KV_HEADS, start + SLOTS, end_key, SHAPE)
            _fill(k_pool, k_ring, step, low, high)
            _fill(v_pool, v_ring, step, low, high)
            step += 1
        round_index += 1


@gluon.jit
def _tokens_and_heads(
    item: gl.tensor, LAYOUT: gl.constexpr, SHAPE: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    rows = CONSUMER * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    first_head = item % (SHAPE.heads // SHAPE.group) * SHAPE.group
    return rows // SHAPE.group, first_head + rows % SHAPE.group


@gluon.jit
def _token_rows(
    base: gl.tensor, tiles: gl.tensor, item: gl.tensor, SHAPE: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """Pointers to a consumer's rows of the queries or the output, and which of them are live."""
    LANES: gl.constexpr = SHAPE.key_dim // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [4, 1], [1, 0])
    tile = load_tile(tiles, item // (SHAPE.heads // SHAPE.group), SHAPE)
    tokens, heads = _tokens_and_heads(item, LAYOUT, SHAPE, CONSUMER)
    channels = gl.arange(0, SHAPE.key_dim, gl.SliceLayout(0, LAYOUT))
    base += tile[0].to(gl.int64) * (SHAPE.heads * SHAPE.key_dim)
    offsets = ((tokens * SHAPE.heads + heads) * SHAPE.key_dim)[:, None] + channels[None, :]
    return base + offsets, (tokens < tile[1])[:, None]


@gluon.jit
def _start_scores(queries: gl.tensor, k_ring: gl.tuple, step: gl.tensor) -> gl.tuple:
    low, high = _take(k_ring, step)
    unused = gl.zeros([ROWS, SLOTS], gl.float32, SCORES)
    return (
        warpgroup_mma(queries, low.permute((1, 0)), unused, use_acc=False, is_async=True),
        warpgroup_mma(queries, high.permute((1, 0)), unused, use_acc=False, is_async=True),
    )


@gluon.jit
def _start_values(
    weights: gl.tuple, weighted: gl.tensor, v_ring: gl.tuple, step: gl.tensor
) -> gl.tensor:
    low, high = _take(v_ring, step)
    started = warpgroup_mma(weights[0], low, weighted, is_async=True)
    return warpgroup_mma(weights[1], high, started, is_async=True)


@gluon.jit
def _hide(
    logits: gl.tensor, positions: gl.tensor, start: gl.tensor, end_key: gl.tensor
) -> gl.tensor:
    slots = gl.arange(0, SLOTS, gl.SliceLayout(0, logits.type.layout))[None, :]
    num_zeros = SLOTS - _num_filled(start, end_key)
    visible = (slots >= num_zeros) & (slots <= (positions - start + num_zeros)[:, None])
    return gl.where(visible, logits, float("-inf"))


@gluon.jit
def _weigh(
    low: gl.tensor, high: gl.tensor, scale: gl.tensor, totals: gl.tensor, largest: gl.tensor
) -> gl.tuple:
    new_largest = gl.maximum(largest, gl.max(gl.maximum(low, high), 1) * scale)
    low = gl.exp2(low * scale - new_largest[:, None])
    high = gl.exp2(high * scale - new_largest[:, None])
    decay = gl.exp2(largest - new_largest)
    return low, high, decay, totals * decay + gl.sum(low + high, 1), new_largest


@gluon.jit
def _operands(low: gl.tensor, high: gl.tensor, like: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, like.type.layout, 2)
    return gl.convert_layout(low.to(DTYPE), LAYOUT), gl.convert_layout(high.to(DTYPE), LAYOUT)


@gluon.jit
def _by_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout))


@gluon.jit
def _run_steps(
    state: gl.tuple, queries: gl.tensor, positions: gl.tensor, scale: gl.tensor,
    k_ring: gl.tuple, v_ring: gl.tuple, turns: gl.tensor,
    stop: gl.tensor, end_key: gl.tensor, CONSUMER: gl.constexpr, MASKED: gl.constexpr, TURNS: gl.constexpr, FENCE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Go on down to key `stop`. The state's weights still wait to be multiplied by their values."""
    weights, weighted, total, largest, start, step = state
    while start > stop:
        start -= 2 * SLOTS
        step += 1
        if TURNS:
            mbarrier.wait(turns.index(CONSUMER), (step & 1) ^ (1 - CONSUMER))
        scores = _start_scores(queries, k_ring, step)
        summing = _start_values(weights, weighted, v_ring, step - 1)
        if TURNS:
            mbarrier.arrive(turns.index(1 - CONSUMER))
        low, high = warpgroup_mma_wait(2, deps=scores)
        _give_back(k_ring, step)
        if MASKED:
            low = _hide(low, positions, start, end_key)
            high = _hide(high, positions, start + SLOTS, end_key)
        low, high, decay, total, largest = _weigh(low, high, scale, total, largest)
        if FENCE:
            # This returns at once, but its loop stops ptxas from moving the softmax below the wait.
            _take(v_ring, step - 1)
        weighted, _, _ = warpgroup_mma_wait(0, deps=(summing, weights[0], weights[1]))
        _give_back(v_ring, step - 1)
        weights = _operands(low, high, weighted, queries.dtype)
        weighted *= _by_row(decay, weighted)[:, None]
    return weights, weighted, total, largest, start, step


@gluon.jit
def _consume(
    q: gl.tensor, out: gl.tensor, parts: gl.tensor, part_lse: gl.tensor, scale: gl.tensor,
    k_ring: gl.tuple, v_ring: gl.tuple, turns: gl.tensor,
    tiles: gl.tensor, num_items: gl.tensor, SHAPE: gl.constexpr, CONSUMER: gl.constexpr, TURNS: gl.constexpr, FENCE: gl.constexpr,
) -> None:  # fmt: skip
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SHAPE.key_dim, 16])
    round_index, step = 0, 0
    item = _item(round_index)
    pointers, live = _token_rows(q, tiles, gl.where(item < num_items, item, 0), SHAPE, CONSUMER)
    fetched = gl.load(pointers, live & (item < num_items), 0.0)
    while item < num_items:
        tile = load_tile(tiles, item // (SHAPE.heads // SHAPE.group), SHAPE)
        _, num_tokens, _, position, first_key, end_key, part, part_stride = tile
        queries = gl.convert_layout(fetched, gl.DotOperandLayout(0, SCORES, 2))
        positions = position + _tokens_and_heads(item, SCORES, SHAPE, CONSUMER)[0]
        start = _last_step_start(first_key, end_key)

        if TURNS:
            mbarrier.wait(turns.index(CONSUMER), (step & 1) ^ (1 - CONSUMER))
        scores = _start_scores(queries, k_ring, step)
        if TURNS:
            mbarrier.arrive(turns.index(1 - CONSUMER))
        low, high = warpgroup_mma_wait(0, deps=scores)
        _give_back(k_ring, step)
        low = _hide(low, positions, start, end_key)
        high = _hide(high, positions, start + SLOTS, end_key)
        total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
        low, high, _, total, largest = _weigh(low, high, scale, total, total + NO_LOGIT)
        weighted = gl.zeros([ROWS, SHAPE.key_dim], gl.float32, OUTPUT)
        state = _operands(low, high, weighted, queries.dtype), weighted, total, largest, start, step

        seen_by_all = gl.maximum(position + 1, first_key)
        state = _run_steps(
            state,
            queries,
            positions,
            scale,
            k_ring,
            v_ring,
            turns,
            seen_by_all,
            end_key,
            CONSUMER,
            True,
            TURNS,
            FENCE,
        )
        state = _run_steps(
            state,
            queries,
            positions,
            scale,
            k_ring,
            v_ring,
            turns,
            first_key,
            end_key,
            CONSUMER,
            False,
            TURNS,
            FENCE,
        )
        weights, weighted, total, largest, _, step = state
        summing = _start_values(weights, weighted, v_ring, step)

        round_index += 1
        next_item = _item(round_index)
        pointers, live = _token_rows(
            q, tiles, gl.minimum(next_item, num_items - 1), SHAPE, CONSUMER
        )
        fetched = gl.load(pointers, live, 0.0)
        weighted, _, _ = warpgroup_mma_wait(0, deps=(summing, weights[0], weights[1]))
        _give_back(v_ring, step)
        step += 1

        total = gl.maximum(_by_row(total, weighted), 1e-30)
        weighted *= (1.0 / total)[:, None]
        if part < 0:
            pointers, live = _token_rows(out, tiles, item, SHAPE, CONSUMER)
            gl.store(
                pointers, gl.convert_layout(weighted.to(queries.dtype), pointers.type.layout), live
            )
        else:
            tokens, heads = _tokens_and_heads(item, OUTPUT, SHAPE, CONSUMER)
            part_rows = (part + tokens * part_stride) * SHAPE.heads + heads
            channels = gl.arange(0, SHAPE.key_dim, gl.SliceLayout(0, OUTPUT))[None, :]
            gl.store(
                parts + part_rows[:, None] * SHAPE.key_dim + channels,
                weighted,
                (tokens < num_tokens)[:, None],
            )
            gl.store(
                part_lse + part_rows,
                _by_row(largest, weighted) + gl.log2(total),
                tokens < num_tokens,
            )
        item = next_item


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def _ring(pool: gl.tensor, WIDTH: gl.constexpr, STAGES: gl.constexpr) -> gl.tuple:
    """Two buffers for each stage, with barriers for when they are filled and when emptied."""
    buffers = gl.allocate_shared_memory(pool.dtype, [2 * STAGES, 1, SLOTS, WIDTH], pool.layout)
    return buffers, _barriers(STAGES, 1), _barriers(STAGES, 2)


@gluon.jit
def hopper_prefill_kernel(
    q: gl.tensor, k_pool: gl.tensor, v_pool: gl.tensor, out: gl.tensor, scale: gl.tensor,
    table: gl.tensor, table_stride: gl.tensor, counts: gl.tensor, tiles: gl.tensor,
    parts: gl.tensor, part_lse: gl.tensor,
    SHAPE: gl.constexpr, STAGES: gl.constexpr, TURNS: gl.constexpr, FENCE: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(OVERLAP)
    k_ring, v_ring = _ring(k_pool, SHAPE.key_dim, STAGES), _ring(v_pool, SHAPE.key_dim, STAGES)
    turns = _barriers(2, 1)
    num_items = gl.load(counts) * (SHAPE.heads // SHAPE.group)
    wait_for_previous_kernel(OVERLAP)
    gl.warp_specialize(
        [
            (
                _consume,
                (
                    q,
                    out,
                    parts,
                    part_lse,
                    scale,
                    k_ring,
                    v_ring,
                    turns,
                    tiles,
                    num_items,
                    SHAPE,
                    gl.constexpr(0),
                    TURNS,
                    FENCE,
                ),
            ),
            (
                _consume,
                (
                    q,
                    out,
                    parts,
                    part_lse,
                    scale,
                    k_ring,
                    v_ring,
                    turns,
                    tiles,
                    num_items,
                    SHAPE,
                    gl.constexpr(1),
                    TURNS,
                    FENCE,
                ),
            ),
            (
                _produce,
                (k_pool, v_pool, k_ring, v_ring, table, table_stride, tiles, num_items, SHAPE),
            ),
        ],
        [4, 1],
        [240, 24],
    )

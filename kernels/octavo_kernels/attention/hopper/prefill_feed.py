"""The warps that bring keys and values to the prefill kernel's consumers.

Keys and values have a ring each, whose stages hold one slice of one step. A step's values are
needed together with the next step's keys, so they are sent after those.

A feed is a pool, the ring that TMA fills from it, and the ring that the consumers read. The two
rings differ only for FP8. Widening it is a chain of waits, so there each feed has its own producer.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from octavo_kernels.attention.hopper.pages import SLOTS, locate
from octavo_kernels.attention.hopper.prefill_tiling import find_item, step_starts
from octavo_kernels.attention.prefill import load_tile
from octavo_kernels.tma import claim, copy_to_shared, give_back, new_ring, sync_warps, take


@gluon.jit
def new_rings(
    DTYPE: gl.constexpr, KEYS: gl.constexpr, VALUES: gl.constexpr, READERS: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """With so many stages of keys and of values."""
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(TILING.channels * BITS // 8, 128), BITS, 3)
    keys = gl.allocate_shared_memory(DTYPE, [KEYS, 1, TILING.keys, TILING.channels], LAYOUT)
    values = gl.allocate_shared_memory(DTYPE, [VALUES, 1, TILING.keys, TILING.channels], LAYOUT)
    return new_ring(keys, KEYS, 1, READERS), new_ring(values, VALUES, 1, READERS)


@gluon.jit
def _matrix(ring: gl.tuple, stage: gl.tensor) -> gl.tensor:
    buffers = ring[0]
    return buffers.index(stage).reshape([buffers.shape[2], buffers.shape[3]])


@gluon.jit
def take_matrix(ring: gl.tuple, index: gl.tensor) -> gl.tensor:
    return _matrix(ring, take(ring, index))


@gluon.jit
def _wait_until_empty(ring: gl.tuple, index: gl.tensor) -> gl.tensor:
    """`claim`, for a stage that threads fill themselves and then `_hand_over`."""
    emptied = ring[2]
    stage = index % emptied.shape[0]
    mbarrier.wait(emptied.index(stage), (index // emptied.shape[0] & 1) ^ 1)
    return stage


@gluon.jit
def _hand_over(ring: gl.tuple, stage: gl.tensor) -> None:
    sync_warps()  # One thread arrives for all.
    mbarrier.arrive(ring[1].index(stage))


@gluon.jit
def add_other_slice(logits: gl.tensor, ring: gl.tuple, index: gl.tensor) -> gl.tensor:
    """Two consumers swap the logits of their channels, through a ring with a stage for each."""
    stage = _wait_until_empty(ring, index)
    ring[0].index(stage).store(logits)
    _hand_over(ring, stage)
    logits += ring[0].index(take(ring, index ^ 1)).load(logits.type.layout)
    sync_warps()
    give_back(ring, index ^ 1)
    return logits


@gluon.jit
def _widen(feed: gl.tuple, step: gl.tensor, TILING: gl.constexpr) -> None:
    """Turns FP8 into float16 once for all consumers, so that queries and weights stay precise."""
    _, narrow, wide = feed
    LANES: gl.constexpr = min(TILING.channels // 8, 16)
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 8], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0]
    )
    source = take_matrix(narrow, step)
    stage = _wait_until_empty(wide, step)
    target = _matrix(wide, stage)
    ROWS: gl.constexpr = TILING.keys // 2  # The registers hold no more at once.
    for first in gl.static_range(0, TILING.keys, ROWS):
        codes = source.slice(first, ROWS).load(LAYOUT)
        target.slice(first, ROWS).store(codes.to(gl.float8e4nv, bitcast=True).to(gl.float16))
    fence_async_shared()
    _hand_over(wide, stage)
    give_back(narrow, step)


@gluon.jit
def _fill(feed: gl.tuple, step: gl.tensor, runs: gl.tuple, TILING: gl.constexpr) -> None:
    """FP8 is widened only when its stage is needed again, by when its copy has had time to land."""
    pool, ring, _ = feed
    RUNS: gl.constexpr = TILING.keys // SLOTS
    if TILING.fp8_stages and step >= TILING.fp8_stages:
        _widen(feed, step - TILING.fp8_stages, TILING)
    for part in gl.static_range(TILING.slices):
        stage, arrival = claim(ring, step * TILING.slices + part, RUNS * pool.block_type.nbytes)
        for run in gl.static_range(RUNS):
            corner = runs[run][0], runs[run][1], part * TILING.channels
            copy_to_shared(pool, corner, arrival, ring[0].index(stage).slice(run * SLOTS, SLOTS, 1))


@gluon.jit
def produce(
    feeds: gl.tuple, table: gl.tensor, table_stride: gl.tensor, work: gl.tuple,
    SHAPE: gl.constexpr, TILING: gl.constexpr,
) -> None:  # fmt: skip
    """Runs both feeds, or one of FP8."""
    round_index, step = 0, 0
    kv_head, tile, exists = find_item(round_index, work, SHAPE)
    previous = (step, step), (step, step)
    while exists:
        _, _, row, _, first_key, end_key, _, _ = load_tile(tile, 0, SHAPE)
        pages, keys = table + row * table_stride, (first_key, end_key)
        highest, lowest = step_starts(first_key, end_key, TILING.keys)
        for start in range(highest, lowest - 1, -TILING.keys):
            runs = (
                locate(pages, kv_head, start, keys, SHAPE),
                locate(pages, kv_head, start + TILING.keys - SLOTS, keys, SHAPE),
            )
            _fill(feeds[0], step, runs, TILING)
            if not TILING.fp8_stages and step > 0:
                _fill(feeds[1], step - 1, previous, TILING)
            previous = runs
            step += 1
        round_index += 1
        kv_head, tile, exists = find_item(round_index, work, SHAPE)
    if TILING.fp8_stages:
        for late in range(gl.maximum(step - TILING.fp8_stages, 0), step):
            _widen(feeds[0], late, TILING)
    else:
        _fill(feeds[1], step - 1, previous, TILING)

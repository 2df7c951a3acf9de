"""Streams a sequence's keys and values from their pages into a ring in shared memory.

A pool is read in runs of 64 slots of one head. A copy that would pass the end of the keys starts
early instead, outside its run, where TMA gives zeros. So a slot that was never written, and may
hold NaN, is never read, and the live keys of such a copy are its last rows.

A ring's stage holds two runs. A producer fills it, and each consumer takes it and gives it back.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from octavo_kernels.hopper.copies import copy_to_shared, describe, new_barriers

RUN_SLOTS = 64
SLOTS = gl.constexpr(RUN_SLOTS)


def describe_pool(pool: Tensor) -> Any:
    """`pool` is dense as [pages, KV heads, slots, width]."""
    width = pool.size(3)
    run = RUN_SLOTS * width
    return describe(
        pool, [pool.numel() // run, RUN_SLOTS, width], [run, width, 1], [1, RUN_SLOTS, width]
    )


@gluon.jit
def num_zero_rows(start: gl.tensor, end_key: gl.tensor) -> gl.tensor:
    return SLOTS - gl.minimum(gl.maximum(end_key - start, 0), SLOTS)


@gluon.jit
def locate(
    pages: gl.tensor, kv_head: gl.tensor, start: gl.tensor, end_key: gl.tensor, SHAPE: gl.constexpr
) -> gl.tuple:
    """The run that holds keys from `start`, and the slot at which to begin its copy."""
    page = gl.load(pages + start // SHAPE.page_size, start < end_key, 0)
    run = (page * (SHAPE.heads // SHAPE.group) + kv_head) * (SHAPE.page_size // SLOTS)
    return run + start % SHAPE.page_size // SLOTS, -num_zero_rows(start, end_key)


@gluon.jit
def new_ring(
    pool: gl.tensor, WIDTH: gl.constexpr, STAGES: gl.constexpr, CONSUMERS: gl.constexpr
) -> gl.tuple:
    buffers = gl.allocate_shared_memory(pool.dtype, [2 * STAGES, 1, SLOTS, WIDTH], pool.layout)
    return buffers, new_barriers(STAGES, 1), new_barriers(STAGES, CONSUMERS)


@gluon.jit
def fill(
    ring: gl.tuple, step: gl.tensor,
    first_pool: gl.tensor, first: gl.tuple, second_pool: gl.tensor, second: gl.tuple,
) -> None:  # fmt: skip
    buffers, filled, emptied = ring
    stage, lap = step % filled.shape[0], step // filled.shape[0]
    mbarrier.wait(emptied.index(stage), (lap & 1) ^ 1)  # the first lap finds it empty
    arrival = filled.index(stage)
    mbarrier.expect(arrival, 2 * first_pool.block_type.nbytes)
    copy_to_shared(first_pool, [first[0], first[1], 0], arrival, buffers.index(2 * stage))
    copy_to_shared(second_pool, [second[0], second[1], 0], arrival, buffers.index(2 * stage + 1))


@gluon.jit
def take(ring: gl.tuple, step: gl.tensor) -> gl.tuple:
    buffers, filled, _ = ring
    stage, lap = step % filled.shape[0], step // filled.shape[0]
    mbarrier.wait(filled.index(stage), lap & 1)
    first = buffers.index(2 * stage).reshape([SLOTS, buffers.shape[3]])
    return first, buffers.index(2 * stage + 1).reshape([SLOTS, buffers.shape[3]])


@gluon.jit
def give_back(ring: gl.tuple, step: gl.tensor) -> None:
    emptied = ring[2]
    mbarrier.arrive(emptied.index(step % emptied.shape[0]))

"""Streams a sequence's keys and values from their pages into a ring in shared memory.

A pool is read in runs of 64 slots of one head. A copy that would pass the end of the keys starts
early instead, outside its run, where TMA gives zeros. So a slot that was never written, and may
hold NaN, is never read, and the live keys of such a copy are its last rows.

A ring's stage holds two runs. A producer fills it, and each consumer takes it and gives it back.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.fp8 import FP8
from octavo_kernels.hopper.copies import copy_to_shared, describe, new_barriers

RUN_SLOTS = 64
SLOTS = gl.constexpr(RUN_SLOTS)


def suits_prefill(sizes: PagedGeometry) -> bool:
    return suits_decode(sizes) and not sizes.latent and sizes.stored_dtype != FP8


def suits_decode(sizes: PagedGeometry) -> bool:
    widths = [(128, 128)] if sizes.stored_dtype == FP8 else [(64, 64), (128, 128), (576, 512)]
    return (
        sizes.dtype.itemsize == 2
        and sizes.page_size >= RUN_SLOTS
        and sizes.group <= 16
        and (sizes.head_dim, sizes.value_dim) in widths
    )


def describe_pools(sizes: PagedGeometry, k_pool: Tensor, v_pool: Tensor) -> tuple[Any, Any] | None:
    """Keys and values, or a latent row's value and tail. None unless the pools consist of runs.

    FP8 is copied as pairs of channels, which can be transposed as 16-bit numbers are.
    """
    page, slot, head, _ = k_pool.stride()
    run = RUN_SLOTS * slot
    if k_pool.stride() != v_pool.stride() or slot != sizes.head_dim or page % run:
        return None
    if (sizes.num_kv_heads > 1 and head % run) or (k_pool.data_ptr() | v_pool.data_ptr()) % 16:
        return None
    num_runs = ((len(k_pool) - 1) * page + (sizes.num_kv_heads - 1) * head) // run
    num_runs += sizes.page_size // RUN_SLOTS

    def as_runs(pool: Tensor) -> Any:
        pool = pool.view(torch.float16) if pool.dtype == FP8 else pool
        box, stride = [RUN_SLOTS, pool.size(3)], pool.stride(1)
        return describe(pool, [num_runs, *box], [RUN_SLOTS * stride, stride, 1], [1, *box])

    if sizes.latent:
        return as_runs(v_pool), as_runs(k_pool[..., sizes.value_dim :])
    return as_runs(k_pool), as_runs(v_pool)


@gluon.jit
def num_zero_rows(start: gl.tensor, end_key: gl.tensor) -> gl.tensor:
    return SLOTS - gl.minimum(gl.maximum(end_key - start, 0), SLOTS)


@gluon.jit
def locate(
    pages: gl.tensor, kv_head: gl.tensor, start: gl.tensor, end_key: gl.tensor, SHAPE: gl.constexpr
) -> gl.tuple:
    """The run that holds keys from `start`, and the slot at which to begin its copy."""
    page = gl.load(pages + start // SHAPE.page_size, start < end_key, 0)
    RUN: gl.constexpr = SLOTS * SHAPE.k_slot
    run = page * (SHAPE.k_page // RUN) + kv_head * (SHAPE.k_head // RUN)
    return run + start % SHAPE.page_size // SLOTS, -num_zero_rows(start, end_key)


@gluon.jit
def _new_buffers(pool: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    WIDTH: gl.constexpr = pool.block_type.shape[2]
    return gl.allocate_shared_memory(pool.dtype, [STAGES, 1, SLOTS, WIDTH], pool.layout)


@gluon.jit
def new_ring(
    first_pool: gl.tensor, second_pool: gl.tensor, STAGES: gl.constexpr, CONSUMERS: gl.constexpr
) -> gl.tuple:
    buffers = _new_buffers(first_pool, STAGES), _new_buffers(second_pool, STAGES)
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
    mbarrier.expect(arrival, first_pool.block_type.nbytes + second_pool.block_type.nbytes)
    copy_to_shared(first_pool, [first[0], first[1], 0], arrival, buffers[0].index(stage))
    copy_to_shared(second_pool, [second[0], second[1], 0], arrival, buffers[1].index(stage))


@gluon.jit
def take(ring: gl.tuple, step: gl.tensor) -> gl.tuple:
    buffers, filled, _ = ring
    stage, lap = step % filled.shape[0], step // filled.shape[0]
    mbarrier.wait(filled.index(stage), lap & 1)
    first = buffers[0].index(stage).reshape([SLOTS, buffers[0].shape[3]])
    return first, buffers[1].index(stage).reshape([SLOTS, buffers[1].shape[3]])


@gluon.jit
def give_back(ring: gl.tuple, step: gl.tensor) -> None:
    emptied = ring[2]
    mbarrier.arrive(emptied.index(step % emptied.shape[0]))

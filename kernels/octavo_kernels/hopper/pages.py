"""How the copy engine finds a sequence's keys and values in their pages.

A pool is read in runs of 64 slots of one head. A copy that would pass the end of the keys starts
early instead, outside its run, where TMA gives zeros. So a slot that was never written, and may
hold NaN, is never read, and the live keys of such a copy are its last rows.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.fp8 import FP8
from octavo_kernels.tma import tensor_descriptor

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
        return tensor_descriptor(pool, [num_runs, *box], [RUN_SLOTS * stride, stride, 1], [1, *box])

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
    """The corner of the copy that brings keys from `start`: its run, slot and channel."""
    page = gl.load(pages + start // SHAPE.page_size, start < end_key, 0)
    RUN: gl.constexpr = SLOTS * SHAPE.k_slot
    run = page * (SHAPE.k_page // RUN) + kv_head * (SHAPE.k_head // RUN)
    return run + start % SHAPE.page_size // SLOTS, -num_zero_rows(start, end_key), 0

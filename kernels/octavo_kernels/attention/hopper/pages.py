"""How TMA finds a sequence's keys and values in their pages.

A pool is read in runs of 64 slots of one head. A copy that would pass the end of the keys starts
early instead, outside its run, where TMA gives zeros. So a slot that was never written, and may
hold NaN, is never read, and the live keys of such a copy are its last rows. Likewise the copy in
which a window begins starts late, and its live keys are its first rows.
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
    widths = (64, 128, 256) if sizes.stored_dtype == FP8 else (64, 128, 256, 512)
    return _suits_both(sizes) and sizes.head_dim == sizes.value_dim and sizes.head_dim in widths


def suits_decode(sizes: PagedGeometry) -> bool:
    widths = [(128, 128), (256, 256)]
    widths += [(512, 512)] if sizes.stored_dtype == FP8 else [(64, 64), (576, 512)]
    return _suits_both(sizes) and (sizes.head_dim, sizes.value_dim) in widths


def _suits_both(sizes: PagedGeometry) -> bool:
    return sizes.dtype.itemsize == 2 and sizes.page_size >= RUN_SLOTS and sizes.group <= 16


def suits_window(window: int) -> bool:
    """A shorter one could begin and end inside a run, and a copy can leave out only one end."""
    return window == 0 or window >= RUN_SLOTS


def consist_of_runs(sizes: PagedGeometry, k_pool: Tensor, v_pool: Tensor) -> bool:
    page, slot, head, _ = k_pool.stride()
    run = RUN_SLOTS * slot
    return (
        k_pool.stride() == v_pool.stride()
        and slot == sizes.head_dim
        and page % run == 0
        and (sizes.num_kv_heads == 1 or head % run == 0)
        and (k_pool.data_ptr() | v_pool.data_ptr()) % 16 == 0
    )


def describe_pools(
    sizes: PagedGeometry, k_pool: Tensor, v_pool: Tensor, channels: int | None = None
) -> tuple[Any, Any]:
    """Keys and values, or a latent row's value and tail.

    A copy brings `channels` of each row. By default it brings all, and FP8 as pairs of channels,
    which can be transposed as 16-bit numbers are.
    """
    page, slot, head, _ = k_pool.stride()
    run = RUN_SLOTS * slot
    num_runs = ((len(k_pool) - 1) * page + (sizes.num_kv_heads - 1) * head) // run
    num_runs += sizes.page_size // RUN_SLOTS

    def as_runs(pool: Tensor) -> Any:
        pool = pool.view(torch.float16) if pool.dtype == FP8 and not channels else pool
        width, stride = pool.size(3), pool.stride(1)
        shape, strides = [num_runs, RUN_SLOTS, width], [RUN_SLOTS * stride, stride, 1]
        return tensor_descriptor(pool, shape, strides, [1, RUN_SLOTS, channels or width])

    if sizes.latent:
        return as_runs(v_pool), as_runs(k_pool[..., sizes.value_dim :])
    return as_runs(k_pool), as_runs(v_pool)


@gluon.jit
def first_slot(start: gl.tensor, keys: gl.tuple, SHAPE: gl.constexpr) -> gl.tensor:
    """The slot in a copy's first row, for the run at `start`. `keys` are the first and the end."""
    slot = gl.minimum(gl.maximum(keys[1] - start, 0), SLOTS) - SLOTS
    if SHAPE.window:
        slot = gl.where(slot < 0, slot, gl.maximum(keys[0] - start, 0))
    return slot


@gluon.jit
def locate(
    pages: gl.tensor, kv_head: gl.tensor, start: gl.tensor, keys: gl.tuple, SHAPE: gl.constexpr
) -> gl.tuple:
    """The run and the slot at which to copy those of `keys` that lie in the run at `start`."""
    page = gl.load(pages + start // SHAPE.page_size, start < keys[1], 0)
    RUN: gl.constexpr = SLOTS * SHAPE.k_slot
    run = page * (SHAPE.k_page // RUN) + kv_head * (SHAPE.k_head // RUN)
    return run + start % SHAPE.page_size // SLOTS, first_slot(start, keys, SHAPE)


@gluon.jit
def fast_tanh(x: gl.tensor) -> gl.tensor:
    """One instruction, with a relative error of 2^-11: that of rounding to float16."""
    return gl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1
    )

"""TMA copies into shared memory, and the barriers that guard them.

Copies go round a ring of stages. A producer claims a stage and fills it, and each consumer takes it
and gives it back. A ring is (buffers, barriers that say filled, barriers that say emptied).
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from octavo_kernels.fp8 import FP8

# Triton 3.6 has only the longer names.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
copy_to_shared = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_rows_to_shared = (
    getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
)


@cache
def _layout(item_bytes: int, row_bytes: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(row_bytes, 128), element_bitwidth=8 * item_bytes, rank=rank)


MATRIX_LAYOUT = gl.constexpr(_layout(2, 128, 2))


def tensor_descriptor(
    base: Tensor, shape: list[int], strides: list[int], box: list[int], keep_fp8: bool = False
) -> TensorDescriptor:
    """A tensor for TMA to copy by the box. What lies outside `shape` reads as zero."""
    base = base.view(torch.uint8) if base.dtype == FP8 and not keep_fp8 else base
    layout = _layout(base.element_size(), base.element_size() * box[-1], len(box))
    return TensorDescriptor(base, shape, strides, box, layout)


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def new_buffers(source: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    """For boxes of the descriptor `source`."""
    SHAPE: gl.constexpr = _stacked(STAGES, source.block_type.shape)
    return gl.allocate_shared_memory(source.dtype, SHAPE, source.layout)


@gluon.jit
def _new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def new_ring(
    buffers: gl.tuple, STAGES: gl.constexpr, PRODUCERS: gl.constexpr, CONSUMERS: gl.constexpr
) -> gl.tuple:
    return buffers, _new_barriers(STAGES, PRODUCERS), _new_barriers(STAGES, CONSUMERS)


@gluon.jit
def claim(ring: gl.tuple, step: gl.tensor, NUM_BYTES: gl.constexpr) -> gl.tuple:
    """Wait until a step's stage is empty. Returns it, and the barrier for the copies into it."""
    _, filled, emptied = ring
    stage, lap = step % filled.shape[0], step // filled.shape[0]
    mbarrier.wait(emptied.index(stage), (lap & 1) ^ 1)  # the first lap finds it empty
    mbarrier.expect(filled.index(stage), NUM_BYTES)
    return stage, filled.index(stage)


@gluon.jit
def take(ring: gl.tuple, step: gl.tensor) -> gl.tensor:
    """Wait until a step's stage is filled, and return it."""
    filled = ring[1]
    stage = step % filled.shape[0]
    mbarrier.wait(filled.index(stage), step // filled.shape[0] & 1)
    return stage


@gluon.jit
def give_back(ring: gl.tuple, step: gl.tensor, wanted: gl.tensor = True) -> None:
    emptied = ring[2]
    mbarrier.arrive(emptied.index(step % emptied.shape[0]), pred=wanted)

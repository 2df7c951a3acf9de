"""TMA copies into shared memory, and the barriers that guard them."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from octavo_kernels.fp8 import FP8

# Triton 3.6 has only the longer name.
copy_to_shared = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@cache
def _layout(item_bytes: int, row_bytes: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(row_bytes, 128), element_bitwidth=8 * item_bytes, rank=rank)


MATRIX_LAYOUT = gl.constexpr(_layout(2, 128, 2))


def describe(
    base: Tensor, shape: list[int], strides: list[int], box: list[int]
) -> TensorDescriptor:
    """A tensor for TMA to copy by the box. What lies outside `shape` reads as zero."""
    base = base.view(torch.uint8) if base.dtype == FP8 else base
    layout = _layout(base.element_size(), base.element_size() * box[-1], len(box))
    return TensorDescriptor(base, shape, strides, box, layout)


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers

"""TMA copies into shared memory, and the barriers that guard them."""

from __future__ import annotations

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# Triton 3.6 has only the longer name.
copy_to_shared = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

_LAYOUTS = {rank: gl.NVMMASharedLayout(128, element_bitwidth=16, rank=rank) for rank in (2, 3)}
MATRIX_LAYOUT = gl.constexpr(_LAYOUTS[2])


def describe(
    base: Tensor, shape: list[int], strides: list[int], box: list[int]
) -> TensorDescriptor:
    """A 16-bit tensor for TMA to copy by the box. What lies outside `shape` reads as zero."""
    return TensorDescriptor(base, shape, strides, box, _LAYOUTS[len(box)])


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers

"""Finishes a projection whose long sums were split between programs."""

from __future__ import annotations

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.activation import activated
from octavo_kernels.dense.epilogue import Epilogue
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

_BLOCK = 1024


def sum_splits(splits: Tensor, epilogue: Epilogue, out: Tensor, gpu: launching.Gpu) -> None:
    """`splits` is fp32 [splits, *out.shape]. They are added in order, so results repeat."""
    assert not epilogue.gated
    launching.launch(
        _sum_splits_kernel, gpu, (len(out), launching.ceil_div(out.size(1), _BLOCK)),
        splits, epilogue.bias, out, SPLITS=len(splits), OUT=out.size(1), BLOCK=_BLOCK,
        ACTIVATION=epilogue.activation, ACCUMULATE=epilogue.accumulate,
    )  # fmt: skip


@triton.jit
def _sum_splits_kernel(
    splits: tl.tensor, bias: tl.tensor, out: tl.tensor,
    SPLITS: tl.constexpr, OUT: tl.constexpr, BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(OVERLAP)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * OUT + columns, columns < OUT
    sums = tl.zeros([BLOCK], tl.float32)
    if bias is not None:
        sums += tl.load(bias + columns, inside)
    wait_for_previous_kernel(OVERLAP)

    for split in tl.static_range(SPLITS):
        sums += tl.load(splits + split * tl.num_programs(0) * OUT + places, inside)
    sums = activated(sums, ACTIVATION)
    if ACCUMULATE:
        sums += tl.load(out + places, inside)
    tl.store(out + places, sums, inside)

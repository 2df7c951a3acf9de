"""How TMA finds a matmul's tokens and weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from octavo_kernels.dense.epilogue import GATED_RUN
from octavo_kernels.tma import tensor_descriptor


def aligned(x: Tensor, packed: bool = False) -> Tensor:
    """`x`, or a copy if its rows are not aligned, or have gaps where they must be `packed`."""
    is_aligned = x.stride(0) > 0 and x.stride(0) * x.itemsize % 16 == x.data_ptr() % 16 == 0
    if is_aligned and (not packed or x.stride(0) == x.size(1)):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def describe_tokens(x: Tensor, rows: int, depth: int) -> Any:
    """With whatever rows lie behind `x` in its last box. Their results are not stored."""
    room = x.untyped_storage().nbytes() // x.itemsize - x.storage_offset() - x.size(1)
    num_rows = min(len(x) + rows, room // x.stride(0) + 1)
    shape = [num_rows, x.size(1)]
    return tensor_descriptor(x, shape, [x.stride(0), 1], [rows, depth], keep_fp8=True)


def describe_weights(
    codes: Tensor, rows: int, depth: int, gate_rows: int, keep_fp8: bool = False
) -> Any:
    """If a matrix in `codes` has `gate_rows`, a box takes a run of them and of up rows in turn."""
    num_rows, width = codes.shape
    if not gate_rows:
        return tensor_descriptor(codes, [num_rows, width], [width, 1], [rows, depth], keep_fp8)
    return tensor_descriptor(
        codes,
        [(num_rows - gate_rows) // GATED_RUN, 2, GATED_RUN, width],
        [GATED_RUN * width, gate_rows * width, width, 1],
        [rows // 2 // GATED_RUN, 2, GATED_RUN, depth],
        keep_fp8,
    )

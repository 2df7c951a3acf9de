"""Launches Hopper's matmul, for one matrix or for a stack of experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.codes import unpack
from octavo_kernels.dense.epilogue import GATED_RUN, Epilogue
from octavo_kernels.dense.hopper.matmul import Problem, Work, hopper_matmul_kernel
from octavo_kernels.dense.hopper_tiles import Tile
from octavo_kernels.dense.quantized import Matrix, is_interleaved
from octavo_kernels.tma import tensor_descriptor


def project(
    x: Matrix, weight: Matrix, epilogue: Epilogue, out: Tensor, gpu: launching.Gpu, tile: Tile
) -> None:
    work = Work(len(out) * tile.fold)
    _launch(x, weight, epilogue, out, work, launching.ceil_div(work.num_rows, tile.rows), gpu, tile)


def project_grouped(
    x: Matrix,
    weight: Matrix,
    epilogue: Epilogue,
    out: Tensor,
    work: Work,
    gpu: launching.Gpu,
    tile: Tile,
) -> None:
    """`out` has a row for each sorted pair. So has `x`, unless `work` has tokens to gather."""
    assert work.tiles is not None
    _launch(x, weight, epilogue, out, work, len(work.tiles), gpu, tile)


def _launch(
    x: Matrix,
    weight: Matrix,
    epilogue: Epilogue,
    out: Tensor,
    work: Work,
    most_row_tiles: int,
    gpu: launching.Gpu,
    tile: Tile,
) -> None:
    codes, scaling, format = unpack(weight)
    inputs, token_scaling, _ = unpack(x)
    if tile.fold > 1 or not _is_aligned(inputs):
        inputs = _aligned(inputs)
    matrix_rows, in_width = weight.shape[-2] * tile.fold, weight.shape[-1] // tile.fold
    inputs = inputs.view(-1, in_width) if tile.fold > 1 else inputs
    problem = Problem(
        out.size(1) * tile.fold, in_width, 0 if work.tokens is None else inputs.stride(0), format,
        *epilogue[1:], matrix_rows, launching.ceil_div(matrix_rows, tile.consumers * tile.columns),
        launching.ceil_div(in_width, tile.depth),
    )  # fmt: skip
    num_tiles = most_row_tiles * problem.column_tiles
    num_programs = min(num_tiles, gpu.num_sms)
    if work.tiles is None:  # the fewest programs that finish in as many rounds
        num_programs = launching.ceil_div(num_tiles, launching.ceil_div(num_tiles, num_programs))
    codes = codes.view(torch.int16) if is_interleaved(weight) else codes
    launching.launch(
        hopper_matmul_kernel, gpu, (num_programs,),
        _input_descriptor(inputs, tile) if work.tokens is None else inputs, token_scaling.rows,
        _weight_descriptor(codes, problem, token_scaling.rows is not None, tile), scaling,
        epilogue.bias, out, *work, PROBLEM=problem, TILE=tile,
        num_warps=tile.warps, maxnreg=168 if tile.consumers * tile.warps == 8 else 128,
        enable_fp_fusion=False,
    )  # fmt: skip


def _is_aligned(x: Tensor) -> bool:
    return x.stride(0) > 0 and x.stride(0) * x.itemsize % 16 == x.data_ptr() % 16 == 0


def _aligned(x: Tensor) -> Tensor:
    """`x`, or a copy of it if its rows are not packed from an aligned start."""
    if x.stride(0) == x.size(1) and _is_aligned(x):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _input_descriptor(x: Tensor, tile: Tile) -> Any:
    """With whatever rows lie behind `x` in its last tile. Their results are not stored."""
    room = x.untyped_storage().nbytes() // x.itemsize - x.storage_offset() - x.size(1)
    num_rows = min(len(x) + tile.rows, room // x.stride(0) + 1)
    shape, box = [num_rows, x.size(1)], [tile.rows, tile.depth]
    return tensor_descriptor(x, shape, [x.stride(0), 1], box, keep_fp8=True)


def _weight_descriptor(codes: Tensor, problem: Problem, keep_fp8: bool, tile: Tile) -> Any:
    """All the rows of a stack. A gated box takes a run of gate rows and one of up rows in turn."""
    width = codes.size(-1) // tile.fold
    num_rows, depth = codes.numel() // width, tile.depth * width // problem.in_width
    if not problem.gated:
        return tensor_descriptor(
            codes, [num_rows, width], [width, 1], [tile.columns, depth], keep_fp8
        )
    return tensor_descriptor(
        codes,
        [(num_rows - problem.out_width) // GATED_RUN, 2, GATED_RUN, width],
        [GATED_RUN * width, problem.out_width * width, width, 1],
        [tile.columns // 2 // GATED_RUN, 2, GATED_RUN, depth],
        keep_fp8,
    )

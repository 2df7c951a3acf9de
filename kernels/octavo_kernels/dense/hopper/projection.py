"""Launches Hopper's matmul, for one matrix or for a stack of experts."""

from __future__ import annotations

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.codes import unpack
from octavo_kernels.dense.epilogue import Epilogue
from octavo_kernels.dense.hopper.descriptors import aligned, describe_tokens, describe_weights
from octavo_kernels.dense.hopper.matmul import Problem, Work, hopper_matmul_kernel
from octavo_kernels.dense.hopper_tiles import Tile
from octavo_kernels.dense.quantized import Matrix, is_interleaved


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
    inputs = aligned(inputs, packed=tile.fold > 1)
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
    codes = codes.view(-1, codes.size(-1) // tile.fold)  # all the rows of a stack
    depth, gate_rows = tile.depth * codes.size(1) // in_width, problem.out_width * problem.gated
    launching.launch(
        hopper_matmul_kernel, gpu, (num_programs,),
        describe_tokens(inputs, tile.rows, tile.depth) if work.tokens is None else inputs,
        token_scaling.rows,
        describe_weights(codes, tile.columns, depth, gate_rows, token_scaling.rows is not None),
        scaling, epilogue.bias, out, *work, PROBLEM=problem, TILE=tile,
        num_warps=tile.warps, maxnreg=168 if tile.consumers * tile.warps == 8 else 128,
        enable_fp_fusion=False,
    )  # fmt: skip

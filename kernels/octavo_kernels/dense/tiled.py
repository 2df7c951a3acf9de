"""`linear` in tiles, for any GPU, shape and format.

One program sums all of an output's products, in order, so its bits do not depend on the tile.
The weights are the matmul's left operand, which may stay in the registers it was decoded in.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.codes import (
    Scaling,
    decoded,
    group_of,
    load_codes,
    load_group_terms,
    unpack,
)
from octavo_kernels.dense.epilogue import Epilogue, finished, load_row_terms, weight_rows
from octavo_kernels.dense.quantized import Matrix
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

_BAND = tl.constexpr(8)


class Tile(NamedTuple):
    rows: int  # tokens
    columns: int  # rows of the weight
    depth: int
    num_warps: int
    num_stages: int


def choose_tile(num_tokens: int, item_bytes: int) -> Tile:
    """Every tile fits the 99 KiB of shared memory that the smallest cards have."""
    rows = min(max(launching.power_of_two(num_tokens), 16), 128)
    if item_bytes == 4:
        return Tile(min(rows, 32), 64, 32, 4, 3)
    if rows <= 32:
        return Tile(rows, 64, 128, 4, 4)
    return Tile(rows, 128, 64, 4 if rows == 64 else 8, 4 if rows == 64 else 3)


def project(x: Tensor, weight: Matrix, epilogue: Epilogue, out: Tensor, gpu: launching.Gpu) -> None:
    tile = choose_tile(len(x), x.element_size())
    codes, scaling, format = unpack(weight)
    column_tiles = launching.ceil_div(len(codes), tile.columns)
    launching.launch(
        _tiled_kernel, gpu, (launching.ceil_div(len(x), tile.rows) * column_tiles,),
        x, x.stride(0), len(x), codes, scaling, epilogue.bias, out,
        OUT=out.size(1), IN=x.size(1), FORMAT=format, **epilogue.constants,
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth,
        num_warps=tile.num_warps, num_stages=tile.num_stages, enable_fp_fusion=False,
    )  # fmt: skip


@triton.jit
def place_of_tile(tile: tl.tensor, row_tiles: tl.tensor, COLUMN_TILES: tl.constexpr) -> tl.tuple:
    """Its row and column. A band of rows goes through all columns, so that it stays in L2."""
    first_row, within = tile // (_BAND * COLUMN_TILES) * _BAND, tile % (_BAND * COLUMN_TILES)
    height = tl.minimum(row_tiles - first_row, _BAND)
    return first_row + within % height, within // height


@triton.jit
def project_tile(
    inputs: tl.tensor, targets: tl.tensor, live: tl.tensor, column_tile: tl.tensor,
    matrix: tl.tensor, weight: tl.tensor, scaling: Scaling, bias: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, ACCUMULATE: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """`inputs` and `targets` point at each token's row. Only the `live` ones are written."""
    rows = weight_rows(column_tile * COLUMNS + tl.arange(0, COLUMNS), OUT, GATED)
    rows += matrix * (2 * OUT if GATED else OUT)
    factors, shifts = load_row_terms(rows[:, None], scaling.rows, bias)
    sums = tl.zeros((COLUMNS, inputs.shape[0]), tl.float32)
    for step in range((IN + DEPTH - 1) // DEPTH):
        channels = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        if IN % DEPTH == 0:
            tokens = tl.load(inputs[None, :] + channels)
        else:
            tokens = tl.load(inputs[None, :] + channels, channels < IN, 0.0)
        values = load_codes(weight, rows, step * DEPTH, IN, DEPTH, FORMAT, DEPTH, "")
        if FORMAT is not None:
            GROUPS: tl.constexpr = (DEPTH - 1) // (FORMAT.group_size or DEPTH) + 1
            groups = group_of(step * DEPTH, FORMAT) + tl.arange(0, GROUPS)
            terms = load_group_terms(scaling, rows[:, None], groups[None, :], IN, FORMAT)
            values = decoded(values, terms, FORMAT)
        sums = tl.dot(values.to(tokens.dtype), tokens, sums, input_precision="ieee")

    outputs = finished(sums * factors + shifts, ACTIVATION, GATED, LIMIT)
    columns = column_tile * outputs.shape[0] + tl.arange(0, outputs.shape[0])[:, None]
    targets, live = targets[None, :] + columns, live[None, :] & (columns < OUT)
    outputs = outputs.to(targets.dtype.element_ty)
    if ACCUMULATE:
        outputs = outputs.to(tl.float32) + tl.load(targets, live, 0.0)
    tl.store(targets, outputs, live)


@triton.jit(do_not_specialize=["num_tokens"])
def _tiled_kernel(
    x: tl.tensor, x_stride: tl.tensor, num_tokens: tl.tensor,
    weight: tl.tensor, scaling: Scaling, bias: tl.tensor, out: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    COLUMN_TILES: tl.constexpr = ((2 * OUT if GATED else OUT) + COLUMNS - 1) // COLUMNS
    row_tile, column_tile = place_of_tile(tl.program_id(0), tl.cdiv(num_tokens, ROWS), COLUMN_TILES)
    tokens = (row_tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    inputs = x + tl.minimum(tokens, num_tokens - 1) * x_stride
    wait_for_previous_kernel(PDL)
    project_tile(
        inputs, out + tokens * OUT, tokens < num_tokens, column_tile, 0, weight, scaling, bias,
        OUT, IN, FORMAT, ACTIVATION, GATED, LIMIT, ACCUMULATE, COLUMNS, DEPTH,
    )  # fmt: skip

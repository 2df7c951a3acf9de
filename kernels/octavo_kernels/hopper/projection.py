"""`linear` in tiles on Hopper, for 16-bit and FP8 weights. The maths is that of `dense/tiled.py`.

A program takes tiles in turn. One warp fetches weights, which needs no wait for the previous
kernel; another fetches inputs; the rest multiply. All go round the same ring of stages.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from octavo_kernels import launching
from octavo_kernels.dense.codes import code_values, load_scales, unpack
from octavo_kernels.dense.epilogue import GATED_RUN, Epilogue, finished, load_row_terms, weight_rows
from octavo_kernels.dense.quantized import Matrix
from octavo_kernels.dense.splits import sum_splits
from octavo_kernels.dense.tiled import place_of_tile
from octavo_kernels.hopper.copies import claim, copy_to_shared, describe, give_back, new_ring, take
from octavo_kernels.language import let_next_kernel_start, wait_for_previous_kernel

_RUN = gl.constexpr(GATED_RUN)


class Tile(NamedTuple):
    rows: int  # tokens
    columns: int  # rows of the weight
    depth: int
    num_stages: int
    num_warps: int
    registers: int
    splits: int = 1  # programs that share a tile's sums


def beats_cublas(num_tokens: int, tile: Tile, out_width: int, in_width: int, gated: bool) -> bool:
    """Measured on an H100. It gains the launch and the activation, and loses on long sums."""
    if gated:  # unless the last tile's empty rows cost more than that
        return -num_tokens % tile.rows < max(128, num_tokens // 10)
    return num_tokens <= (512 if out_width * in_width <= 8 << 20 else 128)


@cache
def choose_tile(
    most_tokens: int,
    weight_shape: tuple[int, int],
    weight_bytes: int,
    may_split: bool,
    num_sms: int,
) -> Tile:
    """The terms are fitted to 0.6B and 8B layers on an H100: matmuls, copies, decoding, and L2."""
    out_width, in_width = weight_shape

    def num_tiles(rows: int, columns: int) -> int:
        return launching.ceil_div(most_tokens, rows) * launching.ceil_div(out_width, columns)

    def cycles(shape: tuple[int, int]) -> float:
        rows, columns = shape
        tiles, copied = num_tiles(rows, columns), 2 * rows + weight_bytes * columns
        step = max(rows * columns / 2048, copied / 80) + (columns / 32 if weight_bytes == 1 else 0)
        return launching.ceil_div(tiles, num_sms) * step + tiles * copied / 8000

    shapes = [(256, 128), (128, 128), (64, 128), (128, 64), (64, 64), (32, 64), (16, 64)]
    rows, columns = min((shape for shape in shapes if shape[0] <= most_tokens), key=cycles)
    depth = 128 if weight_bytes == 1 or rows + columns <= 192 else 64
    splits = 1
    if weight_bytes == 2 and most_tokens <= 16:  # so little work that the barriers count
        depth = 256
    # Half of the SMs read a large weight at only three quarters of the bandwidth.
    if weight_bytes == 2 and in_width >= 4096 and 2 * num_tiles(rows, columns) <= num_sms:
        if rows in (32, 64) and columns == 64:
            rows, depth = rows // 2, 256
        elif may_split and most_tokens <= 16 and in_width >= 8192:
            splits = 2
    stage_bytes = depth * (2 * rows + weight_bytes * columns)
    num_stages = ((200 if rows == 16 else 192) << 10) // stage_bytes
    return Tile(
        rows, columns, depth, num_stages, columns // 16, 128 if rows <= 128 else 168, splits
    )


def project(
    x: Tensor, weight: Matrix, epilogue: Epilogue, out: Tensor, gpu: launching.Gpu, tile: Tile
) -> None:
    codes, scales, block = unpack(weight)
    tiles = launching.ceil_div(len(x), tile.rows) * launching.ceil_div(len(codes), tile.columns)
    rounds = launching.ceil_div(tiles * tile.splits, gpu.num_sms)
    target, terms = out, epilogue
    if tile.splits > 1:
        target, terms = out.new_empty(tile.splits, *out.shape, dtype=torch.float32), Epilogue()
    launching.launch(
        _projection_kernel, gpu, (launching.ceil_div(tiles, rounds), tile.splits),
        _describe_inputs(x, tile),
        _describe_weight(codes, epilogue.gated, tile), len(x), scales, terms.bias, target,
        OUT=out.size(1), IN=launching.ceil_div(x.size(1), tile.splits), BLOCK=block,
        **terms.constants, COLUMNS=tile.columns, STAGES=tile.num_stages,
        num_warps=tile.num_warps, maxnreg=tile.registers, enable_fp_fusion=False,
    )  # fmt: skip
    if tile.splits > 1:
        sum_splits(target, epilogue, out, gpu)


def _describe_inputs(x: Tensor, tile: Tile) -> Any:
    """With whatever rows lie behind `x` in its last tile. Their results are not stored."""
    room = x.untyped_storage().nbytes() // x.itemsize - x.storage_offset() - x.size(1)
    num_rows = min(launching.ceil_div(len(x), tile.rows) * tile.rows, room // x.stride(0) + 1)
    return describe(x, [num_rows, x.size(1)], [x.stride(0), 1], [tile.rows, tile.depth])


def _describe_weight(codes: Tensor, gated: bool, tile: Tile) -> Any:
    num_rows, width = codes.shape
    if not gated:
        return describe(codes, [num_rows, width], [width, 1], [tile.columns, tile.depth])
    return describe(
        codes,
        [num_rows // 2 // GATED_RUN, 2, GATED_RUN, width],
        [GATED_RUN * width, num_rows // 2 * width, width, 1],
        [tile.columns // 2 // GATED_RUN, 2, GATED_RUN, tile.depth],
    )


@gluon.jit
def _new_buffers(source: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    BOX: gl.constexpr = source.block_type.shape
    if len(BOX) == 2:
        shape: gl.constexpr = [STAGES, BOX[0], BOX[1]]
    else:
        shape: gl.constexpr = [STAGES, BOX[0], BOX[1], BOX[2], BOX[3]]  # type: ignore[no-redef]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def _fetch(
    source: gl.tensor, ring: gl.tuple, row_tiles: gl.tensor,
    COLUMN_TILES: gl.constexpr, PASSES: gl.constexpr, INPUTS: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    BOX: gl.constexpr = source.block_type.shape
    buffers, first_pass = ring[0][1 if INPUTS else 0], gl.program_id(1) * PASSES
    wait_for_previous_kernel(OVERLAP and INPUTS)
    step = 0
    for tile in range(gl.program_id(0), row_tiles * COLUMN_TILES, gl.num_programs(0)):
        first = place_of_tile(tile, row_tiles, COLUMN_TILES)[0 if INPUTS else 1] * BOX[0]
        for index in range(first_pass, first_pass + PASSES):
            stage, arrival = claim(ring, step, source.block_type.nbytes)
            corner = [first, index * BOX[1]] if len(BOX) == 2 else [first, 0, 0, index * BOX[3]]
            copy_to_shared(source, corner, arrival, buffers.index(stage))
            step += 1


@gluon.jit
def _arrived(ring: gl.tuple, step: gl.tensor, COLUMNS: gl.constexpr) -> gl.tuple:
    """Wait for a step's weights [columns, depth] and inputs [tokens, depth]."""
    weights, inputs = ring[0]
    stage = take(ring, step)
    held = weights.index(stage)
    matrix = held.reshape([COLUMNS, inputs.shape[2]]) if len(held.shape) > 2 else held
    return matrix, inputs.index(stage)


@gluon.jit
def _sum_plain(
    ring: gl.tuple, zeros: gl.tensor, first: gl.tensor, PASSES: gl.constexpr
) -> gl.tensor:
    sums = warpgroup_mma_init(zeros)
    for step in range(first, first + PASSES):
        weights, inputs = _arrived(ring, step, zeros.shape[0])
        sums = warpgroup_mma(weights, inputs.permute((1, 0)), sums, is_async=True)
        sums = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(sums,)))
        give_back(ring, step - 1, step > first)
    return warpgroup_mma_wait(0, deps=(sums,))


@gluon.jit
def _sum_decoded(
    ring: gl.tuple, zeros: gl.tensor, first: gl.tensor, scales: gl.tensor, places: gl.tensor,
    OUT: gl.constexpr, IN: gl.constexpr, BLOCK: gl.constexpr, GATED: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Each half of a step's weights is decoded while the other half is multiplied."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, zeros.type.layout, 2)
    COLUMNS: gl.constexpr = zeros.shape[0]
    HALF: gl.constexpr = ring[0][1].shape[2] // 2
    if BLOCK > 0:
        rows = weight_rows(places + gl.arange(0, COLUMNS, gl.SliceLayout(1, LAYOUT)), OUT, GATED)
        coming = load_scales(scales, rows, 0, IN, BLOCK)
    sums = warpgroup_mma_init(zeros)
    busy = gl.zeros([COLUMNS, HALF], ring[0][1].dtype, LAYOUT)
    for index in range((IN + 2 * HALF - 1) // (2 * HALF)):
        if BLOCK > 0:
            factors = coming[:, None]
            coming = load_scales(scales, rows, (index + 1) * 2 * HALF, IN, BLOCK)
        codes, inputs = _arrived(ring, first + index, COLUMNS)
        for half in gl.static_range(2):
            values = code_values(codes.slice(half * HALF, HALF, 1).load(LAYOUT), BLOCK)
            decoded = (values * factors if BLOCK > 0 else values).to(busy.dtype)
            tokens = inputs.slice(half * HALF, HALF, 1).permute((1, 0))
            sums = warpgroup_mma(decoded, tokens, sums, is_async=True)
            sums = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(sums, busy))[0])
            busy = decoded
            if half == 0:
                give_back(ring, first + index - 1, index > 0)
    return warpgroup_mma_wait(0, deps=(sums, busy))[0]


@gluon.jit
def _multiply(
    ring: gl.tuple, num_tokens: gl.tensor, scales: gl.tensor, bias: gl.tensor, out: gl.tensor,
    OUT: gl.constexpr, IN: gl.constexpr, BLOCK: gl.constexpr,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, LIMIT: gl.constexpr, ACCUMULATE: gl.constexpr,
    COLUMNS: gl.constexpr, COLUMN_TILES: gl.constexpr, PASSES: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    ROWS: gl.constexpr = ring[0][1].shape[1]
    WIDTH: gl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, ROWS, 16])
    STORED: gl.constexpr = gl.BlockedLayout(
        [8, 1], [WIDTH // 8, 256 // WIDTH], [1, gl.num_warps()], [0, 1]
    )
    row_tiles, step = gl.cdiv(num_tokens, ROWS), 0
    out += gl.program_id(1) * num_tokens * OUT
    wait_for_previous_kernel(OVERLAP)
    for tile in range(gl.program_id(0), row_tiles * COLUMN_TILES, gl.num_programs(0)):
        row_tile, column_tile = place_of_tile(tile, row_tiles, COLUMN_TILES)
        zeros, places = gl.zeros([COLUMNS, ROWS], gl.float32, SUMS), column_tile * COLUMNS
        rows = weight_rows(places + gl.arange(0, COLUMNS, gl.SliceLayout(1, SUMS)), OUT, GATED)
        row_terms = load_row_terms(rows[:, None], scales, bias, BLOCK)
        columns = (column_tile * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(1, STORED)))[:, None]
        tokens = gl.arange(0, ROWS, gl.SliceLayout(0, STORED))[None, :]
        targets = out + (row_tile * ROWS).to(gl.int64) * OUT + (tokens * OUT + columns)
        live = (tokens < num_tokens - row_tile * ROWS) & (columns < OUT)
        if ACCUMULATE and ROWS <= 128:  # larger tiles have no registers to spare
            residual = gl.load(targets, live, 0.0)
        if scales is None:
            sums = _sum_plain(ring, zeros, step, PASSES)
        else:
            sums = _sum_decoded(ring, zeros, step, scales, places, OUT, IN, BLOCK, GATED)
        step += PASSES
        give_back(ring, step - 1)

        outputs = finished(sums, row_terms, ACTIVATION, GATED, LIMIT).to(out.dtype.element_ty)
        if ACCUMULATE and ROWS > 128:
            residual = gl.load(targets, live, 0.0)
        outputs = gl.convert_layout(outputs, STORED)
        gl.store(targets, outputs.to(gl.float32) + residual if ACCUMULATE else outputs, live)


@gluon.jit(do_not_specialize=["num_tokens"])
def _projection_kernel(
    x: gl.tensor, weight: gl.tensor, num_tokens: gl.tensor,
    scales: gl.tensor, bias: gl.tensor, out: gl.tensor,
    OUT: gl.constexpr, IN: gl.constexpr, BLOCK: gl.constexpr,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, LIMIT: gl.constexpr, ACCUMULATE: gl.constexpr,
    COLUMNS: gl.constexpr, STAGES: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(OVERLAP)
    BOX: gl.constexpr = x.block_type.shape
    PASSES: gl.constexpr = (IN + BOX[1] - 1) // BOX[1]
    TILES: gl.constexpr = ((2 * OUT if GATED else OUT) + COLUMNS - 1) // COLUMNS
    ring = new_ring((_new_buffers(weight, STAGES), _new_buffers(x, STAGES)), STAGES, 2, 1)
    row_tiles = gl.cdiv(num_tokens, BOX[0])
    gl.warp_specialize(
        [
            (_multiply, (ring, num_tokens, scales, bias, out, OUT, IN, BLOCK,
                         ACTIVATION, GATED, LIMIT, ACCUMULATE, COLUMNS, TILES, PASSES, OVERLAP)),
            (_fetch, (weight, ring, row_tiles, TILES, PASSES, gl.constexpr(False), OVERLAP)),
            (_fetch, (x, ring, row_tiles, TILES, PASSES, gl.constexpr(True), OVERLAP)),
        ],
        [1, 1],  # warps and registers of the two that fetch
        [24, 24],
    )  # fmt: skip

"""`linear` for a few tokens. It fills shared memory with weights before its input exists.

So memory stays busy while the small kernels before it run. A program takes tiles of output
columns in turn. One step is four strips of 64 input channels, a strip for each warp, which keeps
the chains of dependent matmuls short. Weights and inputs each have a ring of steps.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from octavo_kernels import launching
from octavo_kernels.dense.activation import activated, gated_product
from octavo_kernels.dense.epilogue import Epilogue
from octavo_kernels.hopper.copies import copy_to_shared, describe, new_barriers
from octavo_kernels.language import let_next_kernel_start, wait_for_previous_kernel

STRIP_WIDTH, _STRIPS = 64, 4
STRIPS = gl.constexpr(_STRIPS)
_DEPTH = _STRIPS * STRIP_WIDTH
_SHARED_BYTES = 216 << 10  # nearly all, so that no SM gets two programs while another has none


class Tile(NamedTuple):
    rows: int  # tokens
    columns: int  # rows of the weight
    num_stages: int
    input_stages: int


@cache
def choose_tile(num_tokens: int, out_width: int, in_width: int, num_sms: int) -> Tile | None:
    """None where cuBLAS is as quick. From timing 0.6B and 8B decoder layers on an H100."""
    all_rows, widens = max(launching.power_of_two(num_tokens), 16), out_width > in_width
    if all_rows > (64 if widens else 32):
        return None
    rows = 16 if all_rows <= 32 else all_rows
    fewest = launching.ceil_div(out_width, num_sms // (all_rows // rows))
    columns = max(launching.power_of_two(fewest), 32 if all_rows > 16 or widens else 16)
    if columns > min(128, 4096 // rows):  # several rounds, as a warp holds sums for a whole tile
        rows, columns = all_rows, 64
    passes = launching.ceil_div(in_width, _DEPTH)
    room = _SHARED_BYTES // (2 * _DEPTH)
    input_stages = min(3 if widens else 6, passes, (room - 3 * columns) // rows)
    num_steps = passes * launching.ceil_div(fewest, columns)
    return Tile(
        rows, columns, min((room - input_stages * rows) // columns, num_steps), input_stages
    )


def project(
    x: Tensor,
    weight: Tensor,
    epilogue: Epilogue,
    out: Tensor,
    gpu: launching.Gpu,
    tile: Tile,
) -> None:
    columns = tile.columns // 2 if epilogue.gated else tile.columns
    row_tiles = launching.ceil_div(len(x), tile.rows)
    column_tiles = launching.ceil_div(out.size(1), columns)
    rounds = launching.ceil_div(column_tiles, gpu.num_sms // row_tiles)
    launching.launch(
        _few_rows_kernel, gpu, (row_tiles, launching.ceil_div(column_tiles, rounds)),
        _describe_strips(x, tile.rows), _describe_strips(weight, columns),
        len(x), epilogue.bias, out,
        OUT=out.size(1), IN=x.size(1), STAGES=tile.num_stages, INPUT_STAGES=tile.input_stages,
        **epilogue.constants,
    )  # fmt: skip


def _describe_strips(matrix: Tensor, num_rows: int) -> Any:
    shape = [matrix.size(1) // STRIP_WIDTH, len(matrix), STRIP_WIDTH]
    return describe(
        matrix, shape, [STRIP_WIDTH, matrix.stride(0), 1], [_STRIPS, num_rows, STRIP_WIDTH]
    )


@gluon.jit
def _new_ring(source: gl.tensor, STAGES: gl.constexpr, MATRICES: gl.constexpr) -> gl.tuple:
    BOX: gl.constexpr = source.block_type.shape
    buffers = gl.allocate_shared_memory(
        source.dtype, [STAGES * MATRICES, BOX[0], BOX[1], BOX[2]], source.layout
    )
    return source, buffers, new_barriers(STAGES, 1)


@gluon.jit
def _fetch(
    ring: gl.tuple, step: gl.tensor, wanted: gl.tensor, row: gl.tensor, strip: gl.tensor,
    MATRICES: gl.constexpr, APART: gl.constexpr,
) -> None:  # fmt: skip
    source, buffers, arrivals = ring
    stage = step % arrivals.shape[0]
    mbarrier.expect(arrivals.index(stage), MATRICES * source.block_type.nbytes, pred=wanted)
    for matrix in gl.static_range(MATRICES):
        target = buffers.index(stage * MATRICES + matrix)
        copy_to_shared(
            source, [strip, row + matrix * APART, 0], arrivals.index(stage), target, wanted
        )


@gluon.jit
def _fetch_weights(
    ring: gl.tuple, step: gl.tensor, OUT: gl.constexpr, PASSES: gl.constexpr, MATRICES: gl.constexpr
) -> None:
    BOX: gl.constexpr = ring[0].block_type.shape
    row = (gl.program_id(1) + step // PASSES * gl.num_programs(1)) * BOX[1]
    _fetch(ring, step, row < OUT, row, step % PASSES * STRIPS, MATRICES, OUT)


@gluon.jit
def _fetch_inputs(
    ring: gl.tuple, step: gl.tensor, num_steps: gl.tensor, PASSES: gl.constexpr
) -> None:
    BOX: gl.constexpr = ring[0].block_type.shape
    _fetch(ring, step, step < num_steps, gl.program_id(0) * BOX[1], step % PASSES * STRIPS, 1, 0)


@gluon.jit
def _arrived(ring: gl.tuple, step: gl.tensor) -> gl.tensor:
    """Wait for a step's copies, and return its stage."""
    arrivals = ring[2]
    stage = step % arrivals.shape[0]
    mbarrier.wait(arrivals.index(stage), step // arrivals.shape[0] & 1)
    return stage


@gluon.jit(do_not_specialize=["num_tokens"])
def _few_rows_kernel(
    x: gl.tensor, weight: gl.tensor, num_tokens: gl.tensor, bias: gl.tensor, out: gl.tensor,
    OUT: gl.constexpr, IN: gl.constexpr, STAGES: gl.constexpr, INPUT_STAGES: gl.constexpr,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, LIMIT: gl.constexpr, ACCUMULATE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    """If GATED, the weight's first OUT rows are the gate and the others go with them."""
    let_next_kernel_start(OVERLAP)
    MATRICES: gl.constexpr = 2 if GATED else 1
    ROWS: gl.constexpr = x.block_type.shape[1]
    COLUMNS: gl.constexpr = weight.block_type.shape[1]
    PASSES: gl.constexpr = (IN // x.block_type.shape[2] + STRIPS - 1) // STRIPS
    PRODUCTS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [STRIPS, 1, 1], [1, 16, 8])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(1, PRODUCTS, 2)
    SUMS: gl.constexpr = gl.BlockedLayout([STRIPS, 1, 2], [1, 4, 8], [1, 4, 1], [2, 1, 0])
    RESULTS: gl.constexpr = gl.SliceLayout(0, SUMS)
    weights, inputs = _new_ring(weight, STAGES, MATRICES), _new_ring(x, INPUT_STAGES, 1)
    for ahead in range(STAGES):
        _fetch_weights(weights, ahead, OUT, PASSES, MATRICES)
    num_rounds = gl.cdiv((OUT + COLUMNS - 1) // COLUMNS - gl.program_id(1), gl.num_programs(1))
    tokens = (gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, RESULTS)))[:, None]
    wait_for_previous_kernel(OVERLAP)

    for ahead in range(INPUT_STAGES):
        _fetch_inputs(inputs, ahead, num_rounds * PASSES, PASSES)
    for round_index in range(num_rounds):
        first_column = (gl.program_id(1) + round_index * gl.num_programs(1)) * COLUMNS
        columns = (first_column + gl.arange(0, COLUMNS, gl.SliceLayout(0, RESULTS)))[None, :]
        targets, live = out + tokens * OUT + columns, (tokens < num_tokens) & (columns < OUT)
        if ACCUMULATE:
            residual = gl.load(targets, live, 0.0)
        y = gl.zeros([STRIPS, ROWS, COLUMNS], gl.float32, PRODUCTS)
        up = gl.zeros([STRIPS, ROWS, COLUMNS], gl.float32, PRODUCTS)
        for step in range(round_index * PASSES, (round_index + 1) * PASSES):
            first = MATRICES * _arrived(weights, step)
            rows = inputs[1].index(_arrived(inputs, step)).load(gl.DotOperandLayout(0, PRODUCTS, 2))
            y = mma_v2(rows, weights[1].index(first).permute((0, 2, 1)).load(WEIGHTS), y)
            if GATED:
                up = mma_v2(rows, weights[1].index(first + 1).permute((0, 2, 1)).load(WEIGHTS), up)
            _fetch_inputs(inputs, step + INPUT_STAGES, num_rounds * PASSES, PASSES)
            _fetch_weights(weights, step + STAGES, OUT, PASSES, MATRICES)

        y = gl.sum(gl.convert_layout(y, SUMS), 0)
        if GATED:
            up = gl.sum(gl.convert_layout(up, SUMS), 0)
        if bias is not None:
            y += gl.load(bias + columns, columns < OUT, 0.0)
            if GATED:
                up += gl.load(bias + OUT + columns, columns < OUT, 0.0)
        y = gated_product(y, up, ACTIVATION, LIMIT) if GATED else activated(y, ACTIVATION)
        if ACCUMULATE:
            y += residual
        gl.store(targets, y, live)

"""The matmul kernel of `linear` and `mix_experts` on Hopper. Its maths is that of `dense/tiled.py`.

A program takes tiles in turn. One warp fetches weights, if it can without waiting for the previous
kernel. Others fetch tokens, and one or two consumers multiply, each its own rows of the weight.
All go round the same ring of stages.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from octavo_kernels.dense.codes import Scaling
from octavo_kernels.dense.epilogue import GATED_RUN, finished, load_row_terms, weight_rows
from octavo_kernels.dense.formats import Format
from octavo_kernels.dense.hopper.products import sum_fp8_blocks, sum_plain, sum_widened
from octavo_kernels.dense.tiled import place_of_tile
from octavo_kernels.language import let_next_kernel_start, prefetch_lines, wait_for_previous_kernel
from octavo_kernels.tma import (
    claim,
    copy_rows_to_shared,
    copy_to_shared,
    give_back,
    new_buffers,
    new_ring,
)

_RUN = gl.constexpr(GATED_RUN)
_GATHER_WARPS = gl.constexpr(4)


class Problem(NamedTuple):
    """What a kernel is compiled for, beside its `Tile`. Sizes are those after folding."""

    out_width: int
    in_width: int
    x_stride: int
    format: Format | None
    activation: str | None
    gated: bool
    limit: float | None
    accumulate: bool
    matrix_rows: int
    column_tiles: int
    passes: int  # stages for a tile


class Work(NamedTuple):
    """The rows of the output. Only experts have the other fields, from `SortedPairs`."""

    num_rows: int
    tiles: Tensor | None = None
    num_tiles: Tensor | None = None
    tokens: Tensor | None = None  # the row of the input for each, if that is not sorted


@gluon.jit
def _count_tiles(work: Work, PROBLEM: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    if work.tiles is None:
        count = gl.cdiv(work.num_rows, TILE.rows) * PROBLEM.column_tiles
    else:
        count = gl.load(work.num_tiles) * PROBLEM.column_tiles
    return count


@gluon.jit
def _locate(
    work: Work, tile: gl.tensor, count: gl.tensor, PROBLEM: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    """A tile's matrix, its first token, the end of the matrix's tokens, and its first column."""
    if work.tiles is None:
        row_tiles = gl.cdiv(work.num_rows, TILE.rows)
        row_tile, column_tile = place_of_tile(
            gl.minimum(tile, count - 1), row_tiles, PROBLEM.column_tiles
        )
        matrix, start, end = 0, row_tile * TILE.rows, work.num_rows
    else:
        entry = work.tiles + 4 * (gl.minimum(tile, count - 1) // PROBLEM.column_tiles)
        matrix, start, end = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        column_tile = tile % PROBLEM.column_tiles
    return matrix, start, end, column_tile * (TILE.consumers * TILE.columns)


@gluon.jit
def _prefetch_rows(table: gl.tensor, rows: gl.tensor, PER_ROW: gl.constexpr) -> None:
    """Have L2 fetch these rows of `table`, which consumers read only a step ahead."""
    LINE: gl.constexpr = 512 // table.dtype.element_ty.primitive_bitwidth
    for offset in range(0, PER_ROW + LINE - 1, LINE):
        prefetch_lines(table + (rows.to(gl.int64) * PER_ROW + gl.minimum(offset, PER_ROW - 1)))


@gluon.jit
def _prefetch_scaling(
    scaling: Scaling,
    matrix: gl.tensor,
    column: gl.tensor,
    PROBLEM: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    if scaling.groups is not None:
        GROUPS: gl.constexpr = (PROBLEM.in_width - 1) // PROBLEM.format.group_size + 1
        WARPS: gl.constexpr = gl.num_warps()
        lanes = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
        for first in range(0, TILE.consumers * TILE.columns, 32 * WARPS):
            places = column + (first + lanes) % (TILE.consumers * TILE.columns)
            rows = weight_rows(places, PROBLEM.out_width, PROBLEM.gated)
            rows += matrix * PROBLEM.matrix_rows
            _prefetch_rows(scaling.groups, rows, GROUPS)
            if scaling.zeros is not None:
                _prefetch_rows(scaling.zeros, rows, GROUPS)


@gluon.jit
def _copy_weights(
    weight: gl.tensor, ring: gl.tuple, step: gl.tensor, matrix: gl.tensor, column: gl.tensor,
    index: gl.tensor, PROBLEM: gl.constexpr, TILE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Claims a stage for a tile's pass number `index`, and returns it with its barrier."""
    BOX: gl.constexpr = weight.block_type.shape
    stage, arrival = claim(ring, step, TILE.consumers * weight.block_type.nbytes)
    for part in gl.static_range(len(ring[0][0])):
        first = column + part * TILE.columns
        if PROBLEM.gated:
            run = matrix * (PROBLEM.matrix_rows // _RUN) + first // (2 * _RUN)
            corner = [run, 0, 0, index * BOX[3]]
        else:
            corner = [matrix * PROBLEM.matrix_rows + first, index * BOX[1]]
        copy_to_shared(weight, corner, arrival, ring[0][0][part].index(stage))
    return stage, arrival


@gluon.jit
def _fetch_weights(
    weight: gl.tensor, scaling: Scaling, ring: gl.tuple, work: Work,
    PROBLEM: gl.constexpr, TILE: gl.constexpr,
) -> None:  # fmt: skip
    step, count = 0, _count_tiles(work, PROBLEM, TILE)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        matrix, _, _, column = _locate(work, tile, count, PROBLEM, TILE)
        _prefetch_scaling(scaling, matrix, column, PROBLEM, TILE)
        for index in range(PROBLEM.passes):
            _copy_weights(weight, ring, step, matrix, column, index, PROBLEM, TILE)
            step += 1


@gluon.jit
def _fetch_tokens(
    x: gl.tensor, ring: gl.tuple, work: Work,
    PROBLEM: gl.constexpr, TILE: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    step, count = 0, _count_tiles(work, PROBLEM, TILE)
    wait_for_previous_kernel(PDL)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        start = _locate(work, tile, count, PROBLEM, TILE)[1]
        for index in range(PROBLEM.passes):
            stage, arrival = claim(ring, step, x.block_type.nbytes)
            copy_to_shared(x, [start, index * TILE.depth], arrival, ring[0][1].index(stage))
            step += 1


@gluon.jit
def _fetch_and_gather(
    weight: gl.tensor, scaling: Scaling, x: gl.tensor, ring: gl.tuple, work: Work,
    PROBLEM: gl.constexpr, TILE: gl.constexpr,
) -> None:  # fmt: skip
    """TMA cannot gather the tokens' rows, so each thread copies 16 bytes of them at a time."""
    buffers = ring[0][1]
    VECTOR: gl.constexpr = 128 // buffers.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [4, 8], [_GATHER_WARPS, 1], [1, 0])
    x = x.to(gl.pointer_type(buffers.dtype), bitcast=True)
    step, count = 0, _count_tiles(work, PROBLEM, TILE)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        matrix, start, end, column = _locate(work, tile, count, PROBLEM, TILE)
        places = start + gl.arange(0, TILE.rows, gl.SliceLayout(1, LAYOUT))
        tokens = gl.load(work.tokens + places, places < end, 0)[:, None]
        _prefetch_scaling(scaling, matrix, column, PROBLEM, TILE)
        for index in range(PROBLEM.passes):
            stage, arrival = _copy_weights(weight, ring, step, matrix, column, index, PROBLEM, TILE)
            channels = index * TILE.depth + gl.arange(0, TILE.depth, gl.SliceLayout(0, LAYOUT))
            live = (places < end)[:, None]
            if PROBLEM.in_width % TILE.depth:
                live &= channels[None, :] < PROBLEM.in_width
            sources = (x + channels)[None, :] + tokens.to(gl.int64) * PROBLEM.x_stride
            copy_rows_to_shared(buffers.index(stage), sources, live)
            async_copy.mbarrier_arrive(arrival, increment_count=False)
            step += 1


@gluon.jit
def _consume(
    ring: gl.tuple, work: Work, tensors: gl.tuple,
    PART: gl.constexpr, PROBLEM: gl.constexpr, TILE: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    step, count = 0, _count_tiles(work, PROBLEM, TILE)
    coming = _locate(work, gl.program_id(0), count, PROBLEM, TILE)
    wait_for_previous_kernel(PDL)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        place, coming = coming, _locate(work, tile + gl.num_programs(0), count, PROBLEM, TILE)
        if TILE.tail_rows and place[2] - place[1] <= TILE.tail_rows:
            _multiply(ring, step, place, work, tensors, PART, TILE.tail_rows, PROBLEM, TILE)
        else:
            _multiply(ring, step, place, work, tensors, PART, TILE.rows, PROBLEM, TILE)
        step += PROBLEM.passes


@gluon.jit
def _multiply(
    ring: gl.tuple, step: gl.tensor, place: gl.tuple, work: Work, tensors: gl.tuple,
    PART: gl.constexpr, ROWS: gl.constexpr, PROBLEM: gl.constexpr, TILE: gl.constexpr,
) -> None:  # fmt: skip
    """One consumer's part of a tile, for the tile's first `ROWS` tokens."""
    token_scales, scaling, bias, out = tensors
    matrix, start, end, column = place
    column += PART * TILE.columns
    FORMAT: gl.constexpr = PROBLEM.format
    COLUMNS: gl.constexpr = TILE.columns
    FOLD: gl.constexpr = TILE.fold
    OUT: gl.constexpr = PROBLEM.out_width // FOLD
    ROWS_PER_OUTPUT: gl.constexpr = FOLD * (2 if PROBLEM.gated else 1)
    WIDTH: gl.constexpr = COLUMNS // ROWS_PER_OUTPUT
    WARPS: gl.constexpr = gl.num_warps()
    INSTRUCTION: gl.constexpr = [16, ROWS, 16 if token_scales is None else 32]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], INSTRUCTION)
    STORED: gl.constexpr = gl.BlockedLayout([8, 1], [WIDTH // 8, 256 // WIDTH], [1, WARPS], [0, 1])

    places = column + gl.arange(0, COLUMNS, gl.SliceLayout(1, SUMS))
    rows = weight_rows(places, PROBLEM.out_width, PROBLEM.gated) + matrix * PROBLEM.matrix_rows
    factors, shifts = load_row_terms(rows[:, None] // FOLD, scaling.rows, bias)
    if token_scales is not None:
        scales = _load_token_scales(token_scales, work, start, end, ROWS, FOLD)
    columns = (column // ROWS_PER_OUTPUT + gl.arange(0, WIDTH, gl.SliceLayout(1, STORED)))[:, None]
    tokens = gl.arange(0, ROWS // FOLD, gl.SliceLayout(0, STORED))[None, :]
    targets = out + (start // FOLD).to(gl.int64) * OUT + (tokens * OUT + columns)
    live = (tokens < (end - start) // FOLD) & (columns < OUT)
    EARLY: gl.constexpr = ROWS * COLUMNS <= 2048 * WARPS  # if there are registers to spare
    if PROBLEM.accumulate and EARLY:
        residual = gl.load(targets, live, 0.0)

    sums = gl.zeros([COLUMNS, ROWS], gl.float32, SUMS)
    if FORMAT is None or (token_scales is not None and scaling.groups is None):
        sums = sum_plain(ring, sums, step, PART, PROBLEM.passes)
    elif token_scales is not None:
        sums = sum_fp8_blocks(
            ring, sums, step, scaling, rows, PART, PROBLEM.passes, PROBLEM.in_width, FORMAT
        )
    else:
        sums = sum_widened(
            ring, sums, step, scaling, rows, PART, PROBLEM.passes, PROBLEM.in_width, FORMAT
        )
    give_back(ring, step + PROBLEM.passes - 1)

    if token_scales is not None:
        sums *= gl.convert_layout(scales, gl.SliceLayout(0, SUMS))[None, :]
    if scaling.rows is not None:
        sums *= factors
    if bias is not None:
        sums += shifts * (1 / FOLD)
    if FOLD > 1:
        sums = _unfolded(sums, FOLD)
    ACTIVATION: gl.constexpr = PROBLEM.activation
    LIMIT: gl.constexpr = PROBLEM.limit
    outputs = finished(sums, ACTIVATION, PROBLEM.gated, LIMIT, _RUN // FOLD)
    outputs = outputs.to(out.dtype.element_ty)
    if PROBLEM.accumulate and not EARLY:
        residual = gl.load(targets, live, 0.0)
    outputs = gl.convert_layout(outputs, STORED)
    gl.store(targets, outputs.to(gl.float32) + residual if PROBLEM.accumulate else outputs, live)


@gluon.jit
def _load_token_scales(
    scales: gl.tensor, work: Work, start: gl.tensor, end: gl.tensor,
    ROWS: gl.constexpr, FOLD: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Spread over all threads, so that they take few registers until the sums are done."""
    places = start + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    tokens = gl.minimum(places, end - 1)
    if work.tokens is not None:
        tokens = gl.load(work.tokens + tokens)
    return gl.load(scales + tokens // FOLD)


@gluon.jit
def _unfolded(sums: gl.tensor, FOLD: gl.constexpr) -> gl.tensor:
    """Adds up the sums in which a piece of a weight row met the same piece of a token."""
    LAYOUT: gl.constexpr = sums.type.layout
    rows = gl.arange(0, sums.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    tokens = gl.arange(0, sums.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    sums = gl.where(rows % FOLD == tokens % FOLD, sums, 0.0)
    sums = sums.reshape(sums.shape[0] // FOLD, FOLD, sums.shape[1] // FOLD, FOLD)
    return gl.sum(gl.sum(sums, 3), 1)


@gluon.jit(do_not_specialize=["num_rows"])
def hopper_matmul_kernel(
    x: gl.tensor, token_scales: gl.tensor, weight: gl.tensor, scaling: Scaling, bias: gl.tensor,
    out: gl.tensor, num_rows: gl.tensor, tiles: gl.tensor, num_tiles: gl.tensor, tokens: gl.tensor,
    PROBLEM: gl.constexpr, TILE: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """`x` is a pointer if there are `tokens` to gather, and otherwise a descriptor."""
    STAGES: gl.constexpr = TILE.num_stages
    weights: gl.tuple = (new_buffers(weight, STAGES),)
    if TILE.consumers == 2:
        weights += (new_buffers(weight, STAGES),)
    work, tensors = Work(num_rows, tiles, num_tiles, tokens), (token_scales, scaling, bias, out)
    if tokens is None:
        ring = new_ring((weights, new_buffers(x, STAGES)), STAGES, 2, TILE.consumers)
    else:
        DTYPE: gl.constexpr = x.dtype.element_ty if token_scales is None else gl.float8e4nv
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth)
        inputs = gl.allocate_shared_memory(DTYPE, [STAGES, TILE.rows, TILE.depth], LAYOUT)
        ring = new_ring((weights, inputs), STAGES, 1 + 32 * _GATHER_WARPS, TILE.consumers)
        # The sort may still run. Waiting here lets later kernels read it before their own waits.
        wait_for_previous_kernel(PDL)
    let_next_kernel_start(PDL)

    # The registers of a thread that fetches, and of one in the second consumer.
    FETCH: gl.constexpr = 40 if tokens is None else 56
    SECOND: gl.constexpr = (3 * 168 - FETCH) // 2
    if tokens is not None:  # Experts' tiles always have two consumers.
        gl.warp_specialize([
            (_consume, (ring, work, tensors, gl.constexpr(0), PROBLEM, TILE, PDL)),
            (_consume, (ring, work, tensors, gl.constexpr(1), PROBLEM, TILE, PDL)),
            (_fetch_and_gather, (weight, scaling, x, ring, work, PROBLEM, TILE)),
        ], [4, _GATHER_WARPS], [SECOND, FETCH])  # fmt: skip
    elif TILE.consumers == 2:
        gl.warp_specialize([
            (_consume, (ring, work, tensors, gl.constexpr(0), PROBLEM, TILE, PDL)),
            (_consume, (ring, work, tensors, gl.constexpr(1), PROBLEM, TILE, PDL)),
            (_fetch_weights, (weight, scaling, ring, work, PROBLEM, TILE)),
            (_fetch_tokens, (x, ring, work, PROBLEM, TILE, PDL)),
        ], [4, 1, 1], [SECOND, FETCH, FETCH])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consume, (ring, work, tensors, gl.constexpr(0), PROBLEM, TILE, PDL)),
            (_fetch_weights, (weight, scaling, ring, work, PROBLEM, TILE)),
            (_fetch_tokens, (x, ring, work, PROBLEM, TILE, PDL)),
        ], [1, 1], [FETCH, FETCH])  # fmt: skip

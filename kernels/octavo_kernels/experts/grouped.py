"""`mix_experts` for several tokens: sort by expert, two grouped matmuls, and a weighted sum.

Each pair of a token and an expert has its own row in both matmuls' outputs, so nothing is summed
across programs.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense import tiled
from octavo_kernels.dense.codes import Scaling, unpack
from octavo_kernels.dense.epilogue import Epilogue
from octavo_kernels.dense.fp8_inputs import prepare_inputs
from octavo_kernels.dense.hopper_tiles import (
    choose_expert_tile,
    operands_of,
    row_class,
    suits_hopper,
)
from octavo_kernels.dense.norm import Norm, normalize
from octavo_kernels.dense.quantized import Matrix
from octavo_kernels.dense.tiled import project_tile
from octavo_kernels.experts.sort import SortedPairs, sort_pairs
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

_SUM_BLOCK = 1024

Projection = tuple[Matrix, Epilogue]


def mix(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    norm: Norm | None,
    projections: Sequence[Projection],
    out: Tensor,
    gpu: launching.Gpu,
    squares: bool = False,
) -> None:
    on_hopper = all(suits_hopper(x, matrix, each.gated, gpu) for matrix, each in projections)
    project = _project_on_hopper if on_hopper else _project_in_tiles
    outputs, places = project(x, chosen, norm, projections, gpu, squares)
    sum_pairs(outputs, places, weights, out, projections[-1][1].accumulate, gpu)


def sum_pairs(
    outputs: Tensor,
    places: Tensor,
    weights: Tensor,
    out: Tensor,
    accumulate: bool,
    gpu: launching.Gpu,
) -> None:
    """Each token's weighted sum of the rows that its pairs have at `places` in `outputs`.

    It reads `places` and `weights` before its wait: the experts' first projection has waited for
    them before it lets later kernels start.
    """
    (num_tokens, top_k), width = weights.shape, out.size(1)
    launching.launch(
        _sum_kernel, gpu, (num_tokens, launching.ceil_div(width, _SUM_BLOCK)),
        outputs, places, weights, out,
        TOP_K=top_k, WIDTH=width, BLOCK=_SUM_BLOCK, ACCUMULATE=accumulate,
        **launching.loads_together(),
    )  # fmt: skip


def _project_on_hopper(
    x: Tensor,
    chosen: Tensor,
    norm: Norm | None,
    projections: Sequence[Projection],
    gpu: launching.Gpu,
    squares: bool,
) -> tuple[Tensor, Tensor]:
    """Every pair's output, and the row that each pair has there."""
    from octavo_kernels.dense.hopper import projection

    num_experts, most_tokens = projections[0][0].shape[0], row_class(len(x))
    share = chosen.size(1) / num_experts
    tiles = [choose_expert_tile(most_tokens, share, operands_of(m)) for m, _ in projections]
    pairs = sort_pairs(chosen, num_experts, tiles[0].rows, gpu)
    for (weight, epilogue), tile, gathers in zip(projections, tiles, (True, False), strict=False):
        inputs = prepare_inputs(x, norm if gathers else None, operands_of(weight).in_fp8, gpu)
        x = launching.allocate_rows(x, chosen.numel(), weight.shape[1] // (1 + epilogue.gated))
        epilogue = epilogue._replace(accumulate=False)
        work = projection.Work(
            len(x), pairs.tiles, pairs.num_tiles, pairs.tokens if gathers else None
        )
        projection.project_grouped(inputs, weight, epilogue, x, work, gpu, tile)
        if squares and epilogue.activation:
            x.square_()
    return x, pairs.places


def _project_in_tiles(
    x: Tensor,
    chosen: Tensor,
    norm: Norm | None,
    projections: Sequence[Projection],
    gpu: launching.Gpu,
    squares: bool,
) -> tuple[Tensor, Tensor]:
    num_experts = projections[0][0].shape[0]
    mean_tokens = row_class(len(x)) * chosen.size(1) / num_experts
    # A second tile would read an expert's weights again, so there is room above the mean.
    tile = tiled.choose_tile(int(2 * mean_tokens), x.element_size())
    pairs = sort_pairs(chosen, num_experts, tile.rows, gpu)
    x = x if norm is None else normalize(x, norm)
    for (weight, epilogue), tokens in zip(projections, (pairs.tokens, None), strict=False):
        x = _project(x, tokens, weight, epilogue, pairs, tile, gpu)
        if squares and epilogue.activation:
            x.square_()
    return x, pairs.places


def _project(
    x: Tensor,
    tokens: Tensor | None,
    weight: Matrix,
    epilogue: Epilogue,
    pairs: SortedPairs,
    tile: tiled.Tile,
    gpu: launching.Gpu,
) -> Tensor:
    codes, scaling, format = unpack(weight)
    out = x.new_empty(len(pairs.places), codes.size(1) // (1 + epilogue.gated))
    launching.launch(
        _grouped_kernel, gpu, (len(pairs.tiles) * launching.ceil_div(codes.size(1), tile.columns),),
        x, x.stride(0), tokens, pairs.tiles, pairs.num_tiles, codes, scaling, epilogue.bias, out,
        OUT=out.size(1), IN=x.size(1), FORMAT=format,
        ACTIVATION=epilogue.activation, GATED=epilogue.gated, LIMIT=epilogue.limit,
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth,
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip
    return out


@triton.jit
def _grouped_kernel(
    x: tl.tensor, x_stride: tl.tensor, tokens: tl.tensor, tiles: tl.tensor, num_tiles: tl.tensor,
    weight: tl.tensor, scaling: Scaling, bias: tl.tensor, out: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Without `tokens`, the rows of `x` are sorted already."""
    COLUMN_TILES: tl.constexpr = ((2 * OUT if GATED else OUT) + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) // COLUMN_TILES
    wait_for_previous_kernel(PDL)
    let_next_kernel_start(PDL)  # only now, so that later kernels may read the sort at once

    if tile < tl.load(num_tiles):
        entry = tiles + 4 * tile
        expert, start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        places = (start + tl.arange(0, ROWS)).to(tl.int64)
        sources = tl.minimum(places, end - 1)
        if tokens is not None:
            sources = tl.load(tokens + sources).to(tl.int64)
        project_tile(
            x + sources * x_stride, out + places * OUT, places < end,
            tl.program_id(0) % COLUMN_TILES, expert, weight, scaling, bias,
            OUT, IN, FORMAT, ACTIVATION, GATED, LIMIT, False, COLUMNS, DEPTH,
        )  # fmt: skip


@triton.jit
def _sum_kernel(
    outputs: tl.tensor, places: tl.tensor, weights: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACCUMULATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, targets = channels < WIDTH, out + token * WIDTH + channels
    rows, shares, parts = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    for choice in tl.static_range(TOP_K):
        rows += (tl.load(places + token * TOP_K + choice).to(tl.int64),)
        shares += (tl.load(weights + token * TOP_K + choice),)
    wait_for_previous_kernel(PDL)

    # The next projection is already fetching its weights, so each trip to memory is slow.
    for choice in tl.static_range(TOP_K):
        parts += (tl.load(outputs + rows[choice] * WIDTH + channels, inside, 0.0),)
    residual = tl.load(targets, inside, 0.0) if ACCUMULATE else 0.0
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        total += shares[choice] * parts[choice]
    tl.store(targets, total + residual, inside)

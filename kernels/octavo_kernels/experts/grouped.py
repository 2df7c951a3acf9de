"""`mix_experts` for several tokens: sort by expert, two tiled matmuls, and a weighted sum.

A pair is one token with one of its experts, numbered `token * top_k + place`. Each has its own
row in both matmuls' outputs, so nothing is summed across programs.
"""

from __future__ import annotations

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense import tiled
from octavo_kernels.dense.codes import unpack
from octavo_kernels.dense.epilogue import Epilogue
from octavo_kernels.dense.linear import row_class
from octavo_kernels.dense.one_row import load_expert
from octavo_kernels.dense.quantized import Matrix
from octavo_kernels.dense.tiled import project_tile
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

_SUM_BLOCK = 1024


def mix(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    first: tuple[Matrix, Epilogue],
    second: tuple[Matrix, Epilogue],
    out: Tensor,
    gpu: launching.Gpu,
) -> None:
    (num_experts, width, inner), (num_tokens, top_k) = second[0].shape, chosen.shape
    num_pairs = num_tokens * top_k
    tile = _choose_tile(row_class(num_tokens) * top_k / num_experts, x.element_size())
    order = chosen.new_empty(num_pairs)
    tiles = chosen.new_empty(num_pairs // tile.rows + min(num_experts, num_pairs), 4)
    launching.launch(
        _sort_kernel, gpu, (num_experts,), chosen, num_pairs, order, tiles,
        NUM_EXPERTS=num_experts, ROWS=tile.rows, BLOCK=32 * tile.rows, num_warps=tile.rows // 8,
    )  # fmt: skip

    def project(
        inputs: Tensor, pairs: int, weight: Matrix, epilogue: Epilogue, width: int
    ) -> Tensor:
        codes, scales, block = unpack(weight)
        outputs = x.new_empty(num_pairs, width)
        launching.launch(
            _grouped_kernel, gpu, (len(tiles) * launching.ceil_div(codes.size(1), tile.columns),),
            inputs, inputs.stride(0), order, tiles, codes, scales, epilogue.bias, outputs,
            PAIRS_PER_INPUT=pairs, OUT=width, IN=inputs.size(1), BLOCK=block,
            ACTIVATION=epilogue.activation, GATED=epilogue.gated, LIMIT=epilogue.limit,
            ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth,
            num_warps=tile.num_warps, num_stages=tile.num_stages,
        )  # fmt: skip
        return outputs

    outputs = project(project(x, top_k, *first, inner), 1, *second, width)
    launching.launch(
        _sum_kernel, gpu, (num_tokens, launching.ceil_div(width, _SUM_BLOCK)),
        outputs, weights, out,
        TOP_K=top_k, WIDTH=width, BLOCK=_SUM_BLOCK, ACCUMULATE=second[1].accumulate,
    )  # fmt: skip


def _choose_tile(mean_tokens: float, item_bytes: int) -> tiled.Tile:
    """A second tile would read an expert's weights again, so there is room above the mean."""
    return tiled.choose_tile(int(2 * mean_tokens), item_bytes)


@triton.jit
def _experts_of(
    chosen: tl.tensor, pairs: tl.tensor, num_pairs: tl.tensor, NUM_EXPERTS: tl.constexpr
) -> tl.tensor:
    experts = load_expert(chosen + tl.minimum(pairs, num_pairs - 1), NUM_EXPERTS)
    return tl.where(pairs < num_pairs, experts, NUM_EXPERTS)


@triton.jit(do_not_specialize=["num_pairs"])
def _sort_kernel(
    chosen: tl.tensor, num_pairs: tl.tensor, order: tl.tensor, tiles: tl.tensor,
    NUM_EXPERTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program lists one expert's pairs in `order`, and its tiles as (expert, start, end)."""
    let_next_kernel_start(OVERLAP)
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    wait_for_previous_kernel(OVERLAP)

    earlier, own = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, num_pairs, BLOCK):
        experts = _experts_of(chosen, first + lanes, num_pairs, NUM_EXPERTS)
        earlier += (experts < expert).to(tl.int32)
        own += (experts == expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start + tl.sum(own)
    # Each lane writes a run of its own, so one running sum places them all.
    places = start + tl.cumsum(own, 0) - own
    for first in range(0, num_pairs, BLOCK):
        mine = _experts_of(chosen, first + lanes, num_pairs, NUM_EXPERTS) == expert
        tl.store(order + places, first + lanes, mine)
        places += mine.to(tl.int32)

    # Every earlier expert with a pair may have left a tile part full. Spare tiles are empty.
    first_tile = start // ROWS + tl.minimum(expert, start)
    end_tile = end // ROWS + tl.minimum(expert + 1, end)
    for first in range(first_tile, end_tile, BLOCK):
        entries, listed = tiles + 4 * (first + lanes), first + lanes < end_tile
        tl.store(entries, expert, listed)
        tl.store(entries + 1, start + (first + lanes - first_tile) * ROWS, listed)
        tl.store(entries + 2, end, listed)


@triton.jit
def _grouped_kernel(
    x: tl.tensor, x_stride: tl.tensor, order: tl.tensor, tiles: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    PAIRS_PER_INPUT: tl.constexpr, OUT: tl.constexpr, IN: tl.constexpr, BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(OVERLAP)
    COLUMN_TILES: tl.constexpr = ((2 * OUT if GATED else OUT) + COLUMNS - 1) // COLUMNS
    entry = tiles + 4 * (tl.program_id(0) // COLUMN_TILES)
    wait_for_previous_kernel(OVERLAP)

    expert, start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if start < end:
        places = start + tl.arange(0, ROWS)
        pairs = tl.load(order + tl.minimum(places, end - 1)).to(tl.int64)
        project_tile(
            x + pairs // PAIRS_PER_INPUT * x_stride, out + pairs * OUT, places < end,
            tl.program_id(0) % COLUMN_TILES, expert, weight, scales, bias,
            OUT, IN, BLOCK, ACTIVATION, GATED, LIMIT, False, COLUMNS, DEPTH,
        )  # fmt: skip


@triton.jit
def _sum_kernel(
    outputs: tl.tensor, weights: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACCUMULATE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, targets = channels < WIDTH, out + token * WIDTH + channels
    wait_for_previous_kernel(OVERLAP)

    total = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(TOP_K):
        pair = token * TOP_K + place
        total += tl.load(weights + pair) * tl.load(outputs + pair * WIDTH + channels, inside, 0.0)
    if ACCUMULATE:
        total += tl.load(targets, inside, 0.0)
    tl.store(targets, total, inside)

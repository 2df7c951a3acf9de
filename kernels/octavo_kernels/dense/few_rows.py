"""The kernels behind `linear` for one row and for a few.

Both fetch weights before they wait for the previous kernel, so memory stays busy between
launches. In a gated projection a program takes gate and up rows alternately.
"""

from __future__ import annotations

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.activation import activated
from octavo_kernels.dense.norm import Norm, standardized
from octavo_kernels.dense.tiles import Tile
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel


def project(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    accumulate: bool,
    out: Tensor,
    tile: Tile,
    gpu: launching.Gpu,
) -> None:
    """`norm` is for a tile of one row only."""
    programs = launching.ceil_div(len(weight), tile.columns)
    constants = {
        "OUT": out.size(1),
        "IN": x.size(1),
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "ACTIVATION": activation,
        "GATED": gated,
        "ACCUMULATE": accumulate,
        "num_warps": tile.num_warps,
        "num_stages": tile.num_stages,
    }
    if tile.rows == 1:
        gain, eps, shift, centered = norm or (None, 0.0, None, False)
        launching.launch(
            _one_row_kernel, gpu, (programs,),
            x, gain, shift, eps, weight, bias, out, CENTERED=centered, **constants,
        )  # fmt: skip
    else:
        launching.launch(
            _few_rows_kernel, gpu, (programs, launching.ceil_div(len(x), tile.rows)),
            x, x.stride(0), len(x), weight, bias, out,
            ROWS=tile.rows, PREFETCH=tile.prefetch, **constants,
        )  # fmt: skip


@triton.jit
def _weight_rows(OUT: tl.constexpr, COLUMNS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """This program's rows of the weight. Past the end they repeat the last, to need no mask."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if GATED:
        rows = tl.minimum(columns // 2, OUT - 1) + columns % 2 * OUT
    else:
        rows = tl.minimum(columns, OUT - 1)
    return rows.to(tl.int64)


@triton.jit
def _finish(
    y: tl.tensor, bias: tl.tensor, out_rows: tl.tensor, live: tl.tensor,
    OUT: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    """Take the products `y` [rows, columns] through bias and activation to the output."""
    if bias is not None:
        y += tl.load(bias + _weight_rows(OUT, y.shape[1], GATED))[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        result = activated(gate, ACTIVATION) * up
    else:
        result = activated(y, ACTIVATION)
    columns = tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    inside = live & (columns < OUT)
    if ACCUMULATE:
        result += tl.load(out_rows + columns, inside, 0.0)
    tl.store(out_rows + columns, result, inside)


@triton.jit
def _one_row_kernel(
    x: tl.tensor, norm_gain: tl.tensor, norm_shift: tl.tensor, eps: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    CENTERED: tl.constexpr, OUT: tl.constexpr, IN: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ACCUMULATE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(OVERLAP)
    channels = tl.arange(0, DEPTH)[None, :]
    inside = channels < IN
    rows = weight + _weight_rows(OUT, COLUMNS, GATED)[:, None] * IN
    held = tl.load(rows + channels, inside, 0.0, eviction_policy="evict_first")
    if norm_gain is not None:
        gain = tl.load(norm_gain + channels, inside, 0.0)
    wait_for_previous_kernel(OVERLAP)

    row = tl.load(x + channels, inside, 0.0).to(tl.float32)
    if norm_gain is not None:
        row = standardized(row, inside, eps, IN, CENTERED) * gain
    if norm_shift is not None:
        row += tl.load(norm_shift + channels, inside, 0.0)
    y = tl.sum(held.to(tl.float32) * row, 1)[None, :]
    _finish(y, bias, out, True, OUT, ACTIVATION, GATED, ACCUMULATE)


@triton.jit(do_not_specialize=["num_tokens"])
def _few_rows_kernel(
    x: tl.tensor, x_stride: tl.tensor, num_tokens: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PREFETCH: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ACCUMULATE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(OVERLAP)
    rows = weight + _weight_rows(OUT, COLUMNS, GATED)[:, None] * IN
    if OVERLAP and PREFETCH > 0:
        # The pipelined loop's loads cannot move above the wait, so ask for their cache lines.
        lines = tl.minimum(tl.arange(0, PREFETCH // 64) * 64, IN - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [rows + lines[None, :]],
            dtype=tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
    tokens = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    live = tokens < num_tokens
    wait_for_previous_kernel(OVERLAP)

    y = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in range(0, IN, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        inside = (channels < IN) | (IN % DEPTH == 0)
        weights = tl.load(rows + channels[None, :], inside[None, :], 0.0)
        inputs = x + tokens[None, :] * x_stride + channels[:, None]
        y = tl.dot(weights, tl.load(inputs, live[None, :] & inside[:, None], 0.0), y)
    out_rows = out + tokens[:, None] * OUT
    _finish(tl.trans(y), bias, out_rows, live[:, None], OUT, ACTIVATION, GATED, ACCUMULATE)

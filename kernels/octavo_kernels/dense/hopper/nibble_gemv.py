"""`dense/gemv.py` for interleaved 4-bit weights, whose plain products would outlast their loads.

Tensor cores multiply them. A warp takes a span of 1,024 channels in each pass, as 8 pieces. Each
piece of a row meets every piece of the token, and only the sums of matching pieces are kept.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from octavo_kernels import launching
from octavo_kernels.dense.codes import Scaling, group_of, load_group_terms, scale_values, unpack
from octavo_kernels.dense.epilogue import Epilogue, finished, load_row_terms
from octavo_kernels.dense.formats import Format
from octavo_kernels.dense.gemv import normed
from octavo_kernels.dense.hopper.nibbles import FP4_SHORTFALL, scales_late, widened
from octavo_kernels.dense.norm import Norm
from octavo_kernels.dense.quantized import Matrix
from octavo_kernels.language import let_next_kernel_start, wait_for_previous_kernel
from octavo_kernels.tma import sync_warps

_SPAN, _PIECE = gl.constexpr(1024), gl.constexpr(128)
_LINE = gl.constexpr(64)  # the token's values in one row of shared memory
_LONG_TOKEN = 4096


class Plan(NamedTuple):
    """What a kernel is compiled for. A tile's `rows` divide 16, and so every interleaved matrix."""

    out_width: int
    in_width: int
    gated: bool
    format: Format
    warp_rows: int
    row_warps: int  # warps that take different rows
    span_warps: int  # warps that take a row's spans in turn
    rows: int
    columns: int  # of the output
    width: int  # of a pass
    passes: int


def project(
    x: Tensor,
    weight: Matrix,
    norm: Norm | None,
    epilogue: Epilogue,
    out: Tensor,
    gpu: launching.Gpu,
) -> None:
    codes, scaling, format = unpack(weight)
    assert format is not None
    warp_rows, row_warps, span_warps, registers = _choose_tile(*weight.shape)
    rows, width, num_warps = warp_rows * row_warps, span_warps * _SPAN.value, row_warps * span_warps
    plan = Plan(
        out.size(1), x.size(1), epilogue.gated, format, warp_rows, row_warps, span_warps,
        rows, rows // (1 + epilogue.gated), width, launching.ceil_div(x.size(1), width),
    )  # fmt: skip
    num_tiles, at_once = len(codes) // rows, gpu.num_sms * (2048 // (registers * num_warps))
    # A long token costs enough to read that programs take several tiles, in equal rounds.
    rounds = launching.ceil_div(num_tiles, at_once) if x.size(1) > _LONG_TOKEN else 1
    gain, eps, shift, centered = norm or (None, 0.0, None, False)
    launching.launch(
        _nibble_gemv_kernel, gpu, (launching.ceil_div(num_tiles, rounds),),
        x, gain, shift, eps, codes.view(torch.int32), scaling, epilogue.bias, out,
        PLAN=plan, DEPTH=max(launching.power_of_two(x.size(1)), width),
        CENTERED=centered, **epilogue.constants, num_warps=num_warps, maxnreg=registers,
    )  # fmt: skip


def _choose_tile(out_width: int, in_width: int) -> tuple[int, int, int, int]:
    """A warp's rows, the two counts of warps and a thread's registers.

    They are from timing decoder layers 1,024 to 8,192 wide.
    """
    spans = launching.ceil_div(in_width, _SPAN.value)
    if spans > 8:
        return (2, 2, 2, 168) if spans <= 20 else (2, 2, 4, 128)
    if spans <= 2:
        return 4, 4, 1, 96
    if spans <= 4 and out_width > in_width:
        return 4, 4, 1, 168
    return 2, 8, 1, 96 if spans <= 4 else 128


@gluon.constexpr_function
def _layout(plan: Plan, rows: int, run: int) -> gl.BlockedLayout:
    """Of [rows, channels]. A thread has a `run` of channels in each of its warp's `rows`."""
    return gl.BlockedLayout([rows, run], [1, 32], [plan.row_warps, plan.span_warps], [1, 0])


@gluon.jit
def _weight_rows(tile: gl.tensor, LAYOUT: gl.constexpr, PLAN: gl.constexpr) -> gl.tensor:
    """As `weight_rows`, but with no row past the end, so that addresses differ by constants."""
    places = gl.arange(0, PLAN.rows, gl.SliceLayout(1, LAYOUT))[:, None]
    offsets = places // 2 + places % 2 * PLAN.out_width if PLAN.gated else places
    return tile.to(gl.int64) * PLAN.columns + offsets


@gluon.jit
def _columns(tile: gl.tensor, PLAN: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = _layout(PLAN, PLAN.columns // PLAN.row_warps, 1)
    return tile * PLAN.columns + gl.arange(0, PLAN.columns, gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def _by_group(DTYPE: gl.constexpr, PLAN: gl.constexpr) -> gl.tensor:
    """Zeros like a pass's weights, as [rows, groups, members]. No group is wider than a piece."""
    MEMBERS: gl.constexpr = min(PLAN.format.group_size or _PIECE, _PIECE)
    SHAPE: gl.constexpr = [PLAN.rows, PLAN.width]
    weights = gl.zeros(SHAPE, DTYPE, _layout(PLAN, PLAN.warp_rows, 32))
    return weights.reshape(PLAN.rows, PLAN.width // MEMBERS, MEMBERS)


@gluon.jit
def _hold(
    weight: gl.tensor, scaling: Scaling, bias: gl.tensor, tile: gl.tensor, PLAN: gl.constexpr
) -> gl.tuple:
    """The codes and group terms of each of a tile's passes, and the terms of its rows."""
    IN: gl.constexpr = PLAN.in_width
    FORMAT: gl.constexpr = PLAN.format
    PASSES: gl.constexpr = PLAN.passes
    # In 32 bits, since a loop would take narrower values apart as soon as they arrive.
    CODES: gl.constexpr = _layout(PLAN, PLAN.warp_rows, 4)
    places = gl.arange(0, PLAN.width // 8, gl.SliceLayout(0, CODES))[None, :]
    sources = weight + _weight_rows(tile, CODES, PLAN) * (IN // 8) + places
    like = _by_group(gl.int16, PLAN)
    TERMS: gl.constexpr = gl.SliceLayout(2, like.type.layout)
    starts = like.shape[2] * gl.arange(0, like.shape[1], gl.SliceLayout(0, TERMS))[None, :]
    rows = _weight_rows(tile, TERMS, PLAN)
    passes: gl.tuple = ()
    for index in gl.static_range(PASSES):
        inside = places < (IN - index * PLAN.width) // 8
        codes = gl.load(sources + index * PLAN.width // 8, inside, 0, eviction_policy="evict_first")
        groups = group_of(index * PLAN.width + starts, FORMAT)
        passes += ((codes, load_group_terms(scaling, rows, groups, IN, FORMAT)),)
    own = _weight_rows(tile, _layout(PLAN, PLAN.warp_rows, 1), PLAN)
    return passes, load_row_terms(own, scaling.rows, bias)


@gluon.jit
def _in_pieces(values: gl.tensor, PLAN: gl.constexpr) -> gl.tensor:
    """[rows, channels] as [warps, a warp's pieces, piece], with no value leaving its thread."""
    ROWS: gl.constexpr = values.shape[0] // PLAN.row_warps
    values = values.reshape(PLAN.row_warps, ROWS, PLAN.span_warps, 8, 4, 16, 2)
    return values.permute(0, 2, 1, 3, 5, 4, 6).reshape(gl.num_warps(), ROWS * 8, _PIECE)


@gluon.jit
def _add_pass(
    sums: gl.tensor, held: gl.tuple, token: gl.tensor, INDEX: gl.constexpr, PLAN: gl.constexpr
) -> gl.tensor:
    """`sums` is [warps, a warp's pieces of rows, the 8 pieces of the token]."""
    SUMS: gl.constexpr = sums.type.layout
    LINES: gl.constexpr = gl.BlockedLayout([1, 32], [16, 2], [gl.num_warps(), 1], [1, 0])
    span = token.slice(INDEX * PLAN.width // _LINE, PLAN.width // _LINE).load(LINES)
    span = gl.convert_layout(span.reshape(1, PLAN.width), _layout(PLAN, 1, 32), True)
    right = _in_pieces(span.broadcast_to(PLAN.row_warps, PLAN.width), PLAN).permute(0, 2, 1)
    right = gl.convert_layout(right, gl.DotOperandLayout(1, SUMS, 2), True)

    FORMAT: gl.constexpr = PLAN.format
    LATE: gl.constexpr = scales_late(FORMAT, _PIECE)
    codes, scales, zeros = held[0], held[1][0], held[1][1]
    words = gl.join(codes.to(gl.int16), (codes >> 16).to(gl.int16))
    words = words.reshape(PLAN.rows, PLAN.width // 4)
    values = widened(words, None if LATE else scales, zeros, _by_group(token.dtype, PLAN), FORMAT)
    left = _in_pieces(values.reshape(PLAN.rows, PLAN.width), PLAN)
    left = gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, 2), True)
    if LATE:
        scales = scales.reshape(PLAN.row_warps, PLAN.warp_rows, PLAN.span_warps, 8)
        scales = scales.permute(0, 2, 1, 3).reshape(sums.shape[0], sums.shape[1])
        factors = scale_values(gl.convert_layout(scales, gl.SliceLayout(2, SUMS), True), FORMAT)
        sums += mma_v2(left, right, gl.zeros_like(sums)) * factors[:, :, None]
    else:
        sums = mma_v2(left, right, sums)
    return sums


@gluon.jit
def _row_sums(sums: gl.tensor, PLAN: gl.constexpr) -> gl.tensor:
    """[rows, 1], from the sums of matching pieces."""
    PAIRS: gl.constexpr = gl.SliceLayout(0, sums.type.layout)
    own = gl.arange(0, sums.shape[1], gl.SliceLayout(1, PAIRS))[:, None] % 8
    matches = own == gl.arange(0, 8, gl.SliceLayout(0, PAIRS))[None, :]
    sums = gl.where(matches[None, :, :], sums, 0.0)
    sums = sums.reshape(PLAN.row_warps, PLAN.span_warps, PLAN.warp_rows, 64).permute(0, 2, 1, 3)
    totals = gl.sum(sums.reshape(PLAN.rows, PLAN.span_warps * 64), 1, keep_dims=True)
    totals = gl.convert_layout(totals, _layout(PLAN, PLAN.warp_rows, 1))
    return totals * FP4_SHORTFALL if PLAN.format.element == "fp4" else totals


@gluon.jit
def _nibble_gemv_kernel(
    x: gl.tensor, norm_gain: gl.tensor, norm_shift: gl.tensor, eps: gl.tensor,
    weight: gl.tensor, scaling: Scaling, bias: gl.tensor, out: gl.tensor,
    PLAN: gl.constexpr, DEPTH: gl.constexpr, CENTERED: gl.constexpr,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, LIMIT: gl.constexpr, ACCUMULATE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    WARPS: gl.constexpr = gl.num_warps()
    FLAT: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [1, WARPS], [1, 0])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    IN: gl.constexpr = PLAN.in_width
    PASSES: gl.constexpr = PLAN.passes
    PIECES: gl.constexpr = PLAN.warp_rows * 8
    first = gl.program_id(0)
    passes, row_terms = _hold(weight, scaling, bias, first, PLAN)
    channels = gl.arange(0, DEPTH, gl.SliceLayout(0, FLAT))[None, :]
    inside = channels < IN
    gain = None if norm_gain is None else gl.load(norm_gain + channels, inside, 0.0)
    wait_for_previous_kernel(PDL)

    values = gl.load(x + channels, inside, 0.0)
    residual = gl.load(out + _columns(first, PLAN)) if ACCUMULATE else 0.0
    if norm_gain is not None:
        exact = normed(values, gain, norm_shift, eps, channels, IN, CENTERED)
        values = exact.to(values.dtype)
    lines = values.reshape(DEPTH // _LINE, _LINE)
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    token = gl.allocate_shared_memory(lines.dtype, lines.shape, SWIZZLED, lines)
    sync_warps()  # The compiler would do this in every turn of the loop.

    for tile in range(first, PLAN.out_width // PLAN.columns, gl.num_programs(0)):
        targets = out + _columns(tile, PLAN)
        if tile != first:
            passes, row_terms = _hold(weight, scaling, bias, tile, PLAN)
            if ACCUMULATE:
                residual = gl.load(targets)
        sums = gl.zeros([WARPS, PIECES, 8], gl.float32, SUMS)
        for index in gl.static_range(PASSES):
            sums = _add_pass(sums, passes[index], token, index, PLAN)
        totals = _row_sums(sums, PLAN) * row_terms[0] + row_terms[1]
        outputs = finished(totals, ACTIVATION, GATED, LIMIT, 1)
        gl.store(targets, gl.convert_layout(outputs, targets.type.layout) + residual)

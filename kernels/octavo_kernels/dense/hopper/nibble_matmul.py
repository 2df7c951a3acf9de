"""`linear` for a few tokens and interleaved 4-bit weights, where `matmul.py` outlasts its loads.

Its warps multiply each on their own, and those that share rows add up their sums at the end. So few
rows fill an SM, and a program reads the tokens once. The ring of stages is that of `matmul.py`.
"""

from __future__ import annotations

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from octavo_kernels import launching
from octavo_kernels.dense.codes import Scaling, group_of, load_group_terms, scale_values, unpack
from octavo_kernels.dense.epilogue import GATED_RUN, Epilogue, finished, load_row_terms
from octavo_kernels.dense.hopper.descriptors import aligned, describe_tokens, describe_weights
from octavo_kernels.dense.hopper.nibble_tiles import (
    PIECE,
    SUMS,
    TOKENS,
    WARP_ROWS,
    WARPS,
    add_pieces,
    by_warp,
    choose_plan,
    like_block,
    like_totals,
    load_tokens,
)
from octavo_kernels.dense.hopper.nibbles import FP4_SHORTFALL, scales_late, widened
from octavo_kernels.dense.hopper.products import terms_layout
from octavo_kernels.dense.quantized import Matrix
from octavo_kernels.language import let_next_kernel_start, prefetch_lines, wait_for_previous_kernel
from octavo_kernels.tma import (
    claim,
    copy_to_shared,
    give_back,
    new_buffers,
    new_ring,
    sync_warps,
    take,
)

_RUN = gl.constexpr(GATED_RUN)


def project(x: Tensor, weight: Matrix, epilogue: Epilogue, out: Tensor, gpu: launching.Gpu) -> None:
    codes, scaling, format = unpack(weight)
    assert format is not None
    plan, registers = choose_plan(weight.shape, epilogue.gated, format, gpu.num_sms)
    words, gate_rows = codes.view(torch.int16), plan.out_width * plan.gated
    launching.launch(
        _nibble_matmul_kernel, gpu, (launching.ceil_div(len(codes), plan.blocks * plan.rows),),
        describe_tokens(aligned(x), TOKENS.value, plan.width), len(x),
        describe_weights(words, plan.rows, plan.width // 4, gate_rows), scaling, epilogue.bias, out,
        PLAN=plan, **epilogue.constants, num_warps=WARPS.value, maxnreg=registers,
    )  # fmt: skip


@gluon.jit
def _first_column(PLAN: gl.constexpr) -> gl.tensor:
    """The last program starts early rather than pass the end, so addresses differ by constants."""
    COLUMNS: gl.constexpr = PLAN.blocks * PLAN.columns
    return gl.minimum(gl.program_id(0) * COLUMNS, PLAN.out_width - COLUMNS)


@gluon.jit
def _weight_rows(BLOCK: gl.constexpr, LAYOUT: gl.constexpr, PLAN: gl.constexpr) -> gl.tensor:
    places = gl.arange(0, PLAN.rows, gl.SliceLayout(1, LAYOUT))[:, None]
    if PLAN.gated:
        places = places // (2 * _RUN) * _RUN + places % _RUN + places // _RUN % 2 * PLAN.out_width
    return _first_column(PLAN).to(gl.int64) + places.to(gl.int64) + BLOCK * PLAN.columns


@gluon.jit
def _prefetch_terms(table: gl.tensor, PLAN: gl.constexpr) -> None:
    """Consumers read a program's scales and zeros only a pass ahead."""
    if table is not None:
        PER_ROW: gl.constexpr = (PLAN.in_width - 1) // (PLAN.format.group_size or PLAN.in_width) + 1
        LINE: gl.constexpr = 512 // table.dtype.element_ty.primitive_bitwidth
        SIZE: gl.constexpr = PLAN.blocks * PLAN.columns * PER_ROW
        table += _first_column(PLAN).to(gl.int64) * PER_ROW
        lanes = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
        for start in range(0, SIZE, 32 * WARPS * LINE):
            lines = table + gl.minimum(start + lanes * LINE, SIZE - 1)
            prefetch_lines(lines)
            if PLAN.gated:
                prefetch_lines(lines + PLAN.out_width * PER_ROW)


@gluon.jit
def _claim(ring: gl.tuple, index: gl.tensor, NUM_BYTES: gl.constexpr) -> gl.tuple:
    """A stage comes back while its loads may be in flight, and a copy could overtake them.

    The same fence in the consumers costs 7% of a layer.
    """
    claimed = claim(ring, index, NUM_BYTES)
    fence_async_shared()
    return claimed


@gluon.jit
def _fetch_weights(weight: gl.tensor, ring: gl.tuple, PLAN: gl.constexpr) -> None:
    BLOCKS: gl.constexpr = PLAN.blocks
    for index in range(PLAN.passes):
        stage, arrival = _claim(ring, index, BLOCKS * weight.block_type.nbytes)
        for block in gl.static_range(BLOCKS):
            row, word = _first_column(PLAN) + block * PLAN.columns, index * (PLAN.width // 4)
            corner = [row // _RUN, 0, 0, word] if PLAN.gated else [row, word]
            copy_to_shared(weight, corner, arrival, ring[0][0][block].index(stage))


@gluon.jit
def _fetch_tokens(x: gl.tensor, ring: gl.tuple, PLAN: gl.constexpr, PDL: gl.constexpr) -> None:
    wait_for_previous_kernel(PDL)
    for index in range(PLAN.passes):
        stage, arrival = _claim(ring, index, x.block_type.nbytes)
        copy_to_shared(x, [0, index * PLAN.width], arrival, ring[0][1].index(stage))


@gluon.jit
def _by_group(DTYPE: gl.constexpr, PLAN: gl.constexpr) -> gl.tensor:
    """Zeros like a block's weights, as [rows, groups, members]. No group is wider than a piece."""
    MEMBERS: gl.constexpr = min(PLAN.format.group_size or PIECE, PIECE)
    return like_block(DTYPE, PIECE, PLAN).reshape(PLAN.rows, PLAN.width // MEMBERS, MEMBERS)


@gluon.jit
def _load_terms(scaling: Scaling, index: gl.tensor, PLAN: gl.constexpr) -> gl.tuple:
    """Each block's scales and zeros in a pass."""
    BLOCKS: gl.constexpr = PLAN.blocks
    FORMAT: gl.constexpr = PLAN.format
    GROUPS: gl.constexpr = _by_group(gl.int16, PLAN).shape[1]
    TERMS: gl.constexpr = terms_layout(PLAN.rows, GROUPS, PLAN.row_warps, PLAN.piece_warps)
    groups = index * GROUPS + gl.arange(0, GROUPS, gl.SliceLayout(0, TERMS))[None, :]
    if PLAN.piece_warps == GROUPS:  # They count pieces, of which a group may have several.
        groups = group_of(groups * PIECE, FORMAT)
    terms: gl.tuple = ()
    for block in gl.static_range(BLOCKS):
        rows = _weight_rows(block, TERMS, PLAN)
        terms += (load_group_terms(scaling, rows, groups, PLAN.in_width, FORMAT),)
    return terms


@gluon.jit
def _read_stage(ring: gl.tuple, index: gl.tensor, PLAN: gl.constexpr) -> gl.tuple:
    """A pass's tokens, and each block's codes."""
    BLOCKS: gl.constexpr = PLAN.blocks
    like = like_block(gl.int16, PIECE // 4, PLAN)
    stage = take(ring, index)
    tokens = load_tokens(ring[0][1].index(stage), PLAN)
    codes: gl.tuple = ()
    for block in gl.static_range(BLOCKS):
        buffer = ring[0][0][block].index(stage)
        codes += ((buffer.reshape(like.shape) if PLAN.gated else buffer).load(like.type.layout),)
    if PLAN.stages < PLAN.passes:
        sync_warps()
        give_back(ring, index)
    return tokens, codes


@gluon.jit
def _add_block(
    sums: gl.tensor, codes: gl.tensor, terms: gl.tuple, tokens: gl.tensor, PLAN: gl.constexpr
) -> gl.tensor:
    FORMAT: gl.constexpr = PLAN.format
    LATE: gl.constexpr = scales_late(FORMAT, PIECE)
    like = _by_group(tokens.dtype, PLAN)
    scales, zeros = terms
    if FORMAT.group_size:
        scales = gl.convert_layout(scales, gl.SliceLayout(2, like.type.layout), True)
    if FORMAT.has_zeros:
        zeros = gl.convert_layout(zeros, gl.SliceLayout(2, like.type.layout), True)
    values = widened(codes, None if LATE else scales, zeros, like, FORMAT)
    values = by_warp(values.reshape(PLAN.rows, PLAN.width), PLAN)
    values = gl.convert_layout(values, gl.DotOperandLayout(0, SUMS, 2), True)
    if LATE:
        scales = by_warp(scales, PLAN).reshape(WARPS, WARP_ROWS)
        factors = scale_values(gl.convert_layout(scales, gl.SliceLayout(2, SUMS), True), FORMAT)
        sums += mma_v2(values, tokens, gl.zeros_like(sums)) * factors[:, :, None]
    else:
        sums = mma_v2(values, tokens, sums)
    return sums


@gluon.jit
def _consume(
    ring: gl.tuple, num_tokens: gl.tensor, tensors: gl.tuple, PLAN: gl.constexpr,
    ACTIVATION: gl.constexpr, LIMIT: gl.constexpr, ACCUMULATE: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    scaling, bias, out = tensors
    BLOCKS: gl.constexpr = PLAN.blocks
    TOTALS: gl.constexpr = like_totals(PLAN).type.layout
    STORED: gl.constexpr = finished(like_totals(PLAN), ACTIVATION, PLAN.gated, LIMIT).type.layout
    columns = _first_column(PLAN) + gl.arange(0, PLAN.columns, gl.SliceLayout(1, STORED))[:, None]
    places = gl.arange(0, TOKENS, gl.SliceLayout(0, STORED))[None, :]
    targets, live = out + (places * PLAN.out_width + columns), places < num_tokens
    coming = _load_terms(scaling, 0, PLAN)
    wait_for_previous_kernel(PDL)
    sums: gl.tuple = ()
    residuals: gl.tuple = ()
    for block in gl.static_range(BLOCKS):
        sums += (gl.zeros([WARPS, WARP_ROWS, TOKENS], gl.float32, SUMS),)
        residuals += (gl.load(targets + block * PLAN.columns, live) if ACCUMULATE else 0.0,)

    for index in range(PLAN.passes):
        terms, coming = coming, _load_terms(scaling, index + 1, PLAN)
        tokens, codes = _read_stage(ring, index, PLAN)
        added: gl.tuple = ()
        for block in gl.static_range(BLOCKS):
            added += (_add_block(sums[block], codes[block], terms[block], tokens, PLAN),)
        sums = added

    for block in gl.static_range(BLOCKS):
        rows = _weight_rows(block, TOTALS, PLAN)
        factors, shifts = load_row_terms(rows, scaling.rows, bias)
        totals = add_pieces(sums[block], PLAN)
        if PLAN.format.element == "fp4":
            totals *= FP4_SHORTFALL
        outputs = finished(totals * factors + shifts, ACTIVATION, PLAN.gated, LIMIT)
        is_own = columns + block * PLAN.columns >= gl.program_id(0) * (BLOCKS * PLAN.columns)
        gl.store(targets + block * PLAN.columns, outputs + residuals[block], live & is_own)


@gluon.jit(do_not_specialize=["num_tokens"])
def _nibble_matmul_kernel(
    x: gl.tensor, num_tokens: gl.tensor,
    weight: gl.tensor, scaling: Scaling, bias: gl.tensor, out: gl.tensor, PLAN: gl.constexpr,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, LIMIT: gl.constexpr, ACCUMULATE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    BLOCKS: gl.constexpr = PLAN.blocks
    STAGES: gl.constexpr = PLAN.stages
    weights: gl.tuple = ()
    for _ in gl.static_range(BLOCKS):
        weights += (new_buffers(weight, STAGES),)
    ring = new_ring((weights, new_buffers(x, STAGES)), STAGES, 2, 1)
    _prefetch_terms(scaling.groups, PLAN)
    _prefetch_terms(scaling.zeros, PLAN)
    tensors = scaling, bias, out
    gl.warp_specialize([
        (_consume, (ring, num_tokens, tensors, PLAN, ACTIVATION, LIMIT, ACCUMULATE, PDL)),
        (_fetch_weights, (weight, ring, PLAN)),
        (_fetch_tokens, (x, ring, PLAN, PDL)),
    ], [1, 2], [24, 24])  # fmt: skip

"""The loops that sum a tile's products on Hopper's tensor cores, one for each kind of operands.

The weights are the left operand, which may come from registers, and the tokens the right one,
which may be as narrow as 8. Each loop gives back the stages that it took, but for the last.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from octavo_kernels.dense.codes import Scaling, decoded, group_of, load_group_terms, scale_values
from octavo_kernels.dense.formats import FP8_BLOCK
from octavo_kernels.dense.hopper.nibbles import FP4_SHORTFALL, widened
from octavo_kernels.tma import give_back, take

_BLOCK = gl.constexpr(FP8_BLOCK)
_CHUNK = gl.constexpr(128)


@gluon.jit
def _arrived(ring: gl.tuple, step: gl.tensor, PART: gl.constexpr, zeros: gl.tensor) -> gl.tuple:
    """Wait for a step's weights [columns, depth] and inputs [tokens, depth]."""
    stage = take(ring, step)
    weights, inputs = ring[0][0][PART].index(stage), ring[0][1].index(stage)
    if len(weights.shape) > 2:
        weights = weights.reshape([zeros.shape[0], weights.shape[3]])
    if zeros.shape[1] < inputs.shape[0]:
        inputs = inputs.slice(0, zeros.shape[1], 0)
    return weights, inputs


@gluon.jit
def sum_plain(
    ring: gl.tuple, zeros: gl.tensor, first: gl.tensor, PART: gl.constexpr, PASSES: gl.constexpr
) -> gl.tensor:
    """Both operands have one type, of 16 or 8 bits."""
    sums = warpgroup_mma_init(zeros)
    for step in range(first, first + PASSES):
        weights, inputs = _arrived(ring, step, PART, zeros)
        sums = warpgroup_mma(weights, inputs.permute((1, 0)), sums, is_async=True)
        sums = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(sums,)))
        give_back(ring, step - 1, step > first)
    return warpgroup_mma_wait(0, deps=(sums,))


@gluon.jit
def sum_fp8_blocks(
    ring: gl.tuple, zeros: gl.tensor, first: gl.tensor, scaling: Scaling, rows: gl.tensor,
    PART: gl.constexpr, PASSES: gl.constexpr, IN: gl.constexpr, FORMAT: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """The sums are kept in units of the current block's scale, and converted between blocks.

    Scaling each block's own sum would take a second accumulator, and so a tile of half the size.
    """
    BLOCKS: gl.constexpr = ring[0][1].shape[2] // _BLOCK
    sums = zeros
    unit = _as_unit(load_group_terms(scaling, rows, 0, IN, FORMAT)[0], FORMAT)
    coming = load_group_terms(scaling, rows, 1, IN, FORMAT)[0]
    for index in range(PASSES):
        weights, inputs = _arrived(ring, first + index, PART, zeros)
        for block in gl.static_range(BLOCKS):
            tokens = inputs.slice(block * _BLOCK, _BLOCK, 1).permute((1, 0))
            busy = warpgroup_mma(
                weights.slice(block * _BLOCK, _BLOCK, 1), tokens, sums, is_async=True
            )
            previous, unit = unit, _as_unit(coming, FORMAT)
            coming = load_group_terms(scaling, rows, index * BLOCKS + block + 2, IN, FORMAT)[0]
            ratios = previous / unit
            sums = warpgroup_mma_wait(0, deps=(busy,))
            if block == BLOCKS - 1:
                give_back(ring, first + index, index < PASSES - 1)
            sums *= ratios[:, None]
    return sums * unit[:, None]


@gluon.jit
def _as_unit(scales: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    """A block whose scale is 0 gets a tiny one, so that the sums can be divided by it."""
    factors = scale_values(scales, FORMAT)
    return gl.where(gl.abs(factors) < 2.0**-60, 2.0**-60, factors)


@gluon.constexpr_function
def doublings(start: int, end: int) -> list[int]:
    return [start << bit for bit in range((end // start).bit_length() - 1)]


@gluon.constexpr_function
def terms_layout(
    num_rows: int, num_groups: int, row_warps: int, group_warps: int = 1
) -> gl.DistributedLinearLayout:
    """Of [rows, groups]. A thread has the rows that it multiplies, and neighbouring groups."""
    own_rows, own_groups = [8, *doublings(16 * row_warps, num_rows)], num_groups // group_warps
    return gl.DistributedLinearLayout(
        [[0, group] for group in doublings(1, own_groups)] + [[row, 0] for row in own_rows],
        [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]],
        [[0, group] for group in doublings(own_groups, num_groups)]
        + [[row, 0] for row in doublings(16, 16 * row_warps)],
        [],
        [num_rows, num_groups],
    )


@gluon.jit
def sum_widened(
    ring: gl.tuple, zeros: gl.tensor, first: gl.tensor, scaling: Scaling, rows: gl.tensor,
    PART: gl.constexpr, PASSES: gl.constexpr, IN: gl.constexpr, FORMAT: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Weights are widened to the tokens' 16 bits, one chunk while the one before is multiplied.

    A step waits for its last chunk. Otherwise ptxas would wait after every instruction.
    """
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, zeros.type.layout, 2)
    DEPTH: gl.constexpr = ring[0][1].shape[2]
    CHUNK: gl.constexpr = min(DEPTH // 2, _CHUNK)
    CHUNK_CODES: gl.constexpr = CHUNK // 4 if FORMAT.interleaved else CHUNK
    GROUPS: gl.constexpr = (CHUNK - 1) // (FORMAT.group_size or CHUNK) + 1
    TERMS: gl.constexpr = terms_layout(zeros.shape[0], GROUPS, gl.num_warps())
    rows = gl.convert_layout(rows, gl.SliceLayout(1, TERMS))[:, None]
    groups = gl.arange(0, GROUPS, gl.SliceLayout(0, TERMS))[None, :]
    like = gl.zeros([zeros.shape[0], CHUNK], ring[0][1].dtype, OPERAND)
    coming = _load_step_terms(scaling, rows, groups, 0, DEPTH, CHUNK, IN, FORMAT)
    totals = zeros
    for index in range(PASSES):
        terms = coming
        coming = _load_step_terms(scaling, rows, groups, index + 1, DEPTH, CHUNK, IN, FORMAT)
        weights, inputs = _arrived(ring, first + index, PART, zeros)
        codes: gl.tuple = ()
        for chunk in gl.static_range(DEPTH // CHUNK):
            codes += (weights.slice(chunk * CHUNK_CODES, CHUNK_CODES, 1).load(OPERAND),)
        sums, busy = warpgroup_mma_init(totals), like
        for chunk in gl.static_range(DEPTH // CHUNK):
            values = _weights_of(codes[chunk], terms[chunk], like, GROUPS, FORMAT)
            tokens = inputs.slice(chunk * CHUNK, CHUNK, 1).permute((1, 0))
            sums = warpgroup_mma(values, tokens, sums, is_async=True)
            if chunk == DEPTH // CHUNK - 1:
                totals = warpgroup_mma_wait(0, deps=(sums, busy, values))[0]
            elif chunk > 0:
                sums = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(sums, busy))[0])
            busy = values
        give_back(ring, first + index, index < PASSES - 1)
    return totals * FP4_SHORTFALL if FORMAT.element == "fp4" else totals


@gluon.jit
def _load_step_terms(
    scaling: Scaling, rows: gl.tensor, groups: gl.tensor, index: gl.tensor,
    DEPTH: gl.constexpr, CHUNK: gl.constexpr, IN: gl.constexpr, FORMAT: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The scales and zeros of each chunk of a step."""
    GROUPS: gl.constexpr = groups.shape[1]
    terms: gl.tuple = ()
    for chunk in gl.static_range(DEPTH // CHUNK):
        number = index * (DEPTH // CHUNK) + chunk
        # From a product, the compiler sees that it may load several at once.
        start = number * GROUPS if GROUPS > 1 else group_of(number * CHUNK, FORMAT)
        terms += (load_group_terms(scaling, rows, start + groups, IN, FORMAT),)
    return terms


@gluon.jit
def _weights_of(
    codes: gl.tensor, terms: gl.tuple, like: gl.tensor, GROUPS: gl.constexpr, FORMAT: gl.constexpr
) -> gl.tensor:
    """In the type and layout of `like`. No value moves between threads."""
    grouped = like.reshape(like.shape[0], GROUPS, like.shape[1] // GROUPS)
    scales, zeros = terms
    if FORMAT.group_size:
        scales = gl.convert_layout(scales, gl.SliceLayout(2, grouped.type.layout))
    if FORMAT.has_zeros:
        zeros = gl.convert_layout(zeros, gl.SliceLayout(2, grouped.type.layout))
    if FORMAT.interleaved:
        values = widened(codes, scales, zeros, grouped, FORMAT).reshape(like.shape)
    else:
        values = decoded(codes, (scales, zeros), FORMAT).to(like.dtype)
    return gl.convert_layout(values, like.type.layout, assert_trivial=True)

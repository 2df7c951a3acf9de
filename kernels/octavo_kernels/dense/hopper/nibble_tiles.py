"""How `nibble_matmul.py` shares a matrix among programs, warps and threads.

A program has blocks of weight rows, and goes along all of them in passes. Of each block and pass, a
warp takes 16 rows and a piece of 128 channels.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octavo_kernels.dense.formats import Format
from octavo_kernels.dense.hopper.products import doublings
from octavo_kernels.dense.hopper_tiles import MAX_NIBBLE_TOKENS
from octavo_kernels.launching import ceil_div

TOKENS, WARPS = gl.constexpr(MAX_NIBBLE_TOKENS), gl.constexpr(8)
WARP_ROWS, PIECE = gl.constexpr(16), gl.constexpr(128)
SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [WARPS.value, 1, 1], [1, 16, 8]))
_MOST_TILES = 8  # of 16 rows, in a program


class Plan(NamedTuple):
    """What a kernel is compiled for."""

    out_width: int
    in_width: int
    gated: bool
    format: Format
    row_warps: int  # warps that take different rows
    piece_warps: int  # warps that take different pieces of the same rows
    blocks: int
    rows: int  # of a block
    columns: int  # of the output, for a block
    width: int  # of a pass
    passes: int
    stages: int


def choose_plan(
    shape: tuple[int, ...], gated: bool, format: Format, num_sms: int
) -> tuple[Plan, int]:
    """With a thread's registers at the launch. From timing decoder layers 2,048 to 8,192 wide.

    Two programs on an SM hide each other's waits. But one is quicker if halves of its rows would be
    uneven, or if its ring holds them whole. It then takes over half of the shared memory, so that
    no SM gets two, and leaves room for a program of the next projection.
    """
    num_rows, in_width = shape
    tiles = ceil_div(num_rows, WARP_ROWS.value * num_sms)
    is_alone = tiles in (1, 3) or (tiles == 2 and in_width <= 4096)
    ring_bytes, registers = (128 << 10, 88) if is_alone else (96 << 10, 80)
    if not is_alone:
        tiles = ceil_div(tiles, 2 * ceil_div(tiles, 2 * _MOST_TILES))
    most_blocks = 2 if 0 < format.group_size < PIECE.value and not is_alone else 3  # for registers
    row_warps = next(count for count in (1, 2, 4) if tiles <= count * most_blocks)
    piece_warps, blocks = WARPS.value // row_warps, ceil_div(tiles, row_warps)
    rows, width = row_warps * WARP_ROWS.value, piece_warps * PIECE.value
    passes, stage_bytes = ceil_div(in_width, width), width * (2 * TOKENS.value + blocks * rows // 2)
    plan = Plan(
        num_rows // (1 + gated), in_width, gated, format, row_warps, piece_warps, blocks,
        rows, rows // (1 + gated), width, passes, min(ring_bytes // stage_bytes, passes),
    )  # fmt: skip
    return plan, registers


@gluon.jit
def like_block(DTYPE: gl.constexpr, DEPTH: gl.constexpr, PLAN: gl.constexpr) -> gl.tensor:
    """Zeros [rows, channels] with `DEPTH` channels to a piece, as the tensor cores take them."""
    pieces = gl.zeros([WARPS, WARP_ROWS, DEPTH], DTYPE, gl.DotOperandLayout(0, SUMS, 2))
    pieces = pieces.reshape(PLAN.row_warps, PLAN.piece_warps, WARP_ROWS, DEPTH)
    return pieces.permute(0, 2, 1, 3).reshape(PLAN.rows, PLAN.piece_warps * DEPTH)


@gluon.jit
def by_warp(block: gl.tensor, PLAN: gl.constexpr) -> gl.tensor:
    """[rows, channels] as [warps, a warp's rows, its channels]. No value leaves its thread."""
    DEPTH: gl.constexpr = block.shape[1] // PLAN.piece_warps
    block = block.reshape(PLAN.row_warps, WARP_ROWS, PLAN.piece_warps, DEPTH)
    return block.permute(0, 2, 1, 3).reshape(WARPS, WARP_ROWS, DEPTH)


@gluon.jit
def load_tokens(buffer: gl.tensor, PLAN: gl.constexpr) -> gl.tensor:
    """A pass's [tokens, channels] as [warps, a warp's piece, tokens]."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(1, SUMS, 2)
    like = gl.zeros([WARPS, PIECE, TOKENS], buffer.dtype, OPERAND).permute(2, 0, 1)
    like = like.reshape(TOKENS, PLAN.row_warps, PLAN.width)
    tokens = buffer.load(gl.SliceLayout(1, like.type.layout))[:, None, :].broadcast_to(like.shape)
    return gl.convert_layout(tokens.reshape(TOKENS, WARPS, PIECE).permute(1, 2, 0), OPERAND, True)


@gluon.constexpr_function
def _parts_layout(piece_warps: int, rows: int) -> gl.DistributedLinearLayout:
    """Of [pieces, rows, tokens]. A thread has all pieces of a gate row and of its up row."""
    warps = [[0, row, 0] for row in (4, *doublings(16, rows))]
    return gl.DistributedLinearLayout(
        [[0, 8, 0]] + [[piece, 0, 0] for piece in doublings(1, piece_warps)],
        [[0, 0, 1], [0, 0, 2], [0, 0, 4], [0, 1, 0], [0, 2, 0]],
        warps + [[0, 0, 0]] * (3 - len(warps)),
        [],
        [piece_warps, rows, 8],
    )


@gluon.jit
def add_pieces(sums: gl.tensor, PLAN: gl.constexpr) -> gl.tensor:
    """The warps' sums as a block's [rows, tokens]."""
    parts = sums.reshape(PLAN.row_warps, PLAN.piece_warps, WARP_ROWS, TOKENS).permute(1, 0, 2, 3)
    parts = parts.reshape(PLAN.piece_warps, PLAN.rows, TOKENS)
    return gl.sum(gl.convert_layout(parts, _parts_layout(PLAN.piece_warps, PLAN.rows)), 0)


@gluon.jit
def like_totals(PLAN: gl.constexpr) -> gl.tensor:
    """Zeros like the result of `add_pieces`."""
    SHAPE: gl.constexpr = [PLAN.rows, TOKENS]
    LAYOUT: gl.constexpr = gl.SliceLayout(0, _parts_layout(PLAN.piece_warps, PLAN.rows))
    return gl.zeros(SHAPE, gl.float32, LAYOUT)

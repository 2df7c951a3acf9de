"""Whether Hopper's matmul can take a product, and in which tiles.

The plain matmul, in `tiled.py`, chooses its own.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.codes import unpack
from octavo_kernels.dense.epilogue import GATED_RUN
from octavo_kernels.dense.quantized import Matrix, is_interleaved

MAX_NIBBLE_TOKENS = 8  # of `hopper/nibble_matmul.py`: the columns of one instruction
_ROW_CLASSES, _MANY_ROWS = (1, 8, 16, 32, 64, 128, 256, 512, 2048), 8192
_RING_BYTES = 200 << 10
_COLUMNS = 64  # the weight rows of one tensor core instruction


class Tile(NamedTuple):
    rows: int  # tokens
    columns: int  # rows of the weight, for each consumer
    depth: int
    num_stages: int
    consumers: int = 1
    # Each row of both operands is read as this many shorter ones. A few long rows then make enough
    # tiles for all SMs, and yet no sum is shared between programs.
    fold: int = 1
    tail_rows: int = 0  # a tile with no more tokens than this multiplies only these
    warps: int = 4  # of each consumer


class Operands(NamedTuple):
    weight_bytes: float
    token_bytes: int
    # The widths that a row may be cut into, for folding, are multiples of this. 0 forbids it.
    run: int

    @property
    def in_fp8(self) -> bool:
        return self.token_bytes == 1

    @property
    def is_widened(self) -> bool:
        return self.weight_bytes < self.token_bytes


def operands_of(weight: Matrix) -> Operands:
    if isinstance(weight, Tensor):
        return Operands(2, 2, 128)
    format = weight.format
    run = 0 if format.has_zeros and not format.group_size else max(format.group_size, 128)
    return Operands(1 / format.codes_per_byte, 1 if format.fp8_inputs else 2, run)


def suits_hopper(x: Tensor, weight: Matrix, gated: bool, gpu: launching.Gpu) -> bool:
    num_rows, in_width = weight.shape[-2:]
    return (
        gpu.runs_hopper_kernels
        and x.itemsize == 2
        and (operands_of(weight).weight_bytes >= 1 or is_interleaved(weight))
        and unpack(weight)[0].data_ptr() % 16 == in_width % 32 == 0
        and not (gated and num_rows % (2 * GATED_RUN))
    )


def row_class(num_tokens: int) -> int:
    """The token count that tiles are chosen for. There are few, so few kernels are compiled."""
    return next((count for count in _ROW_CLASSES if num_tokens <= count), _MANY_ROWS)


def gemv_beats_matmul(shape: tuple[int, ...]) -> bool:
    """For one token and interleaved weights. A decoder layer 8,192 wide is slower by GEMV."""
    return min(shape) < 8192


def beats_cublas(num_tokens: int, tile: Tile, shape: tuple[int, ...], gated: bool) -> bool:
    """Measured on an H100. Our kernel saves a launch and a pass, but is slower on long sums."""
    out_width, in_width = shape
    if gated:  # unless the last tile's empty rows cost more than that
        return -num_tokens % tile.rows < max(128, num_tokens // 10)
    if out_width % 8:  # cuBLAS has only slow kernels for outputs whose rows are not aligned
        return True
    return num_tokens <= (512 if out_width * in_width <= 8 << 20 else 128)


@cache
def choose_tile(
    most_tokens: int, shape: tuple[int, ...], operands: Operands, may_fold: bool, num_sms: int
) -> Tile:
    """The tile that takes the fewest cycles, by a model fitted to layers 1,024 to 28,672 wide."""
    out_width, in_width = shape

    def cycles(tile: Tile) -> float:
        columns = tile.consumers * tile.columns
        num_tiles = launching.ceil_div(most_tokens * tile.fold, tile.rows)
        num_tiles *= launching.ceil_div(out_width * tile.fold, columns)
        # Each of these is for one input channel of one tile.
        copied = operands.token_bytes * tile.rows + operands.weight_bytes * columns
        multiplying = tile.rows * columns * operands.token_bytes / 4096
        if operands.is_widened:
            multiplying = max(multiplying, 1.7 + 1.6 * tile.consumers)
        per_sm = launching.ceil_div(num_tiles, num_sms) * max(multiplying, copied / 64)
        return (per_sm + num_tiles * copied / 8000) / tile.fold  # the last term is L2's

    foldable = may_fold and operands.run
    folds = [1] + [fold for fold in (2, 4) if foldable and in_width % (fold * operands.run) == 0]
    candidates = (
        _filled(rows, _COLUMNS, consumers, operands, fold)
        for fold in folds
        for rows in (256, 128, 64, 32, 16, 8)
        for consumers in (1, 2)
        if min(most_tokens, 8) * fold <= rows <= max(most_tokens * fold, 8)
        and (consumers == 2 or rows < 256)
    )
    tile = min(candidates, key=cycles)
    if operands.weight_bytes == 2 and tile.consumers == 2:  # In step, they are up to 10% quicker.
        return tile._replace(columns=2 * tile.columns, consumers=1, warps=8)
    if operands.weight_bytes < 1 and tile.rows < 256:  # A longer ring costs up to 12%.
        return tile._replace(num_stages=4)
    return tile


def choose_expert_tile(most_tokens: int, share: float, operands: Operands) -> Tile:
    """For experts that each take this `share` of the tokens on average. Any of them may take all.

    Further tiles would read an expert's weights again, so there is room above the mean. That costs
    little, since a tile with few tokens multiplies only a quarter of its rows.
    """
    rows = launching.power_of_two(int(2 * share * most_tokens))
    rows = min(max(rows, 64), 256, max(most_tokens, 8))  # the tensor cores take 8 or more
    columns = 2 * _COLUMNS if rows == 128 and not operands.is_widened else _COLUMNS
    return _filled(rows, columns, 2, operands)._replace(tail_rows=rows // 4 if rows >= 64 else 0)


def _filled(rows: int, columns: int, consumers: int, operands: Operands, fold: int = 1) -> Tile:
    """With the deepest stages of which shared memory holds four. Each stage has a fixed cost."""
    channel_bytes = operands.token_bytes * rows + operands.weight_bytes * consumers * columns
    depth = next((d for d in (256, 128) if 4 * d * channel_bytes <= _RING_BYTES), 64)
    num_stages = min(int(_RING_BYTES // (depth * channel_bytes)), 12)
    return Tile(rows, columns, depth, num_stages, consumers, fold)

"""Takes a rank's part from a stored tensor. What it leaves of a mapped file is never read."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from octavo.distributed.shard import CannotSplit, Shard, Split, Width
from octavo_kernels import NIBBLE_RUN, Format, Matrix, Quantized


def split_channels(shard: Shard, count: int, format: Format | None) -> Split:
    """An MLP's inner channels, which are the inputs of a projection stored in `format`."""
    run = max(format.group_size if format else 0, NIBBLE_RUN)  # which aligns any rows
    shortest = NIBBLE_RUN if format and format.codes_per_byte == 2 else 1
    # Ranks may share a group, each with a copy of its scale. None then straddles two.
    while run > shortest and count < run * shard.num_ranks:
        run //= 2
    return shard.in_runs(count, run, "inner channels")


def check_scales_follow(name: str, inputs: Width, format: Format | None) -> None:
    """A rank's inputs must be whole groups of weights with one scale, or lie inside one."""
    if not isinstance(inputs, Split) or format is None:
        return
    [span] = inputs.spans
    if size := format.group_size:
        is_whole = span.start % size == 0 and (span.stop % size == 0 or span.stop == inputs.whole)
        # Rank 0 answers for all, and its run could lie inside a group where the next one's cannot.
        is_inside = size % len(span) == 0 or span.stop == inputs.whole
        if not (is_whole or (is_inside and span.start // size == (span.stop - 1) // size)):
            raise CannotSplit(f"{name} would be cut inside its groups of {size} weights")
    if len(span) % format.codes_per_byte:
        raise CannotSplit(f"{name} would be cut inside a byte")


def cut(value: Matrix, shape: Sequence[Width]) -> Matrix:
    """Dimensions beyond `shape` stay whole."""
    for dim, width in enumerate(shape):
        if not isinstance(width, Split) or width.held == width.whole:
            continue
        if isinstance(value, Tensor):
            value = _take(value, dim, width.spans)
        elif dim < len(value.shape) - 1:
            value = value.map(partial(_take, dim=dim, spans=width.spans))
        else:
            value = _take_inputs(value, *width.spans)
    return value


def _take(tensor: Tensor, dim: int, spans: Sequence[range]) -> Tensor:
    parts = [tensor.narrow(dim, span.start, len(span)) for span in spans]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _take_inputs(matrix: Quantized, span: range) -> Quantized:
    format = matrix.format
    per_byte, size = format.codes_per_byte, format.group_size or matrix.shape[-1]
    codes = matrix.codes[..., span.start // per_byte : span.stop // per_byte]
    groups = slice(span.start // size, -(-span.stop // size))
    zeros = None if matrix.zeros is None else matrix.zeros[..., groups]
    return Quantized(codes, matrix.scales[..., groups], format, zeros, matrix.row_scales)

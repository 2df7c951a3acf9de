"""A parameter is where one checkpoint tensor goes. Filling it takes only this rank's part."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.distributed.shard import CannotSplit, Shard, Split, Width, held, whole
from octavo_kernels import NIBBLE_RUN, Format, Matrix, Quantized, dequantized

Convert = Callable[[Tensor], Tensor]

_COPIED_BYTES = 64 << 20
_DUMMY_SCALE = 2.0**-18


class Parameter(NamedTuple):
    shape: tuple[Width, ...]
    target: Matrix  # It has as many elements as this rank holds of `shape`.
    convert: Convert | None
    rounded: bool = False  # The value is rounded to FP8 as it loads.
    transposed: bool = False  # The checkpoint has the last two dimensions swapped.
    sorts_inputs: bool = False  # The layer sorts its inputs by their groups.

    @property
    def stored_shape(self) -> tuple[int, ...]:
        sizes = tuple(map(whole, self.shape))
        return (*sizes[:-2], sizes[-1], sizes[-2]) if self.transposed else sizes

    @property
    def takes_floats(self) -> bool:
        return isinstance(self.target, Quantized) or self.target.is_floating_point()

    def fill(self, value: Matrix) -> None:
        target, convert = self.target, self.convert or (lambda same: same)
        device = target.codes.device if isinstance(target, Quantized) else target.device
        if self.transposed:
            value = dequantized(value, torch.float32).mT
        # Rows are rounded whole and cut afterwards, so the codes do not depend on the ranks.
        value = cut(value, self.shape[:-1] if self.rounded else self.shape)
        if isinstance(value, Quantized) and isinstance(target, Quantized) and not self.rounded:
            _copy_codes(value.map(convert), target)
            return
        if isinstance(value, Quantized):
            value = value.map(lambda part: part.to(device)).dequantize(torch.float32)
        if self.convert or self.rounded or self.transposed:
            exact = value.ndim <= 1 and value.is_floating_point()
            value = convert(value.to(device, torch.float32 if exact else None))
        if self.rounded:
            value = cut(Quantized.nearest(value), (*map(held, self.shape[:-1]), self.shape[-1]))
        if isinstance(target, Quantized):
            assert isinstance(value, Quantized)
            target.copy_(value)
        else:
            target.copy_(dequantized(value, target.dtype).reshape(target.shape))

    def fill_randomly(self, generator: torch.Generator) -> None:
        if isinstance(target := self.target, Quantized):
            format = target.format
            codes = target.codes.view(torch.uint8).random_(generator=generator)
            codes &= 0xFE if format.element == "fp8" else 0xFF  # Both of FP8's NaNs are odd.
            scale = {"e8m0": 127 - 12, "e4m3": 1.0}.get(format.scale_type, _DUMMY_SCALE)
            target.scales.fill_(scale)
            if target.zeros is not None:
                target.zeros.fill_(8 if format.element == "int4" else 128)
            if target.row_scales is not None:
                target.row_scales.fill_(_DUMMY_SCALE)
        elif target.is_floating_point():
            target.uniform_(-1e-3, 1e-3, generator=generator)
        else:
            target.zero_()


def _copy_codes(source: Quantized, target: Quantized) -> None:
    """Copy a few rows or experts at a time: reordering codes takes several times their size."""
    count = target.shape[0]
    step = max(_COPIED_BYTES * count // target.nbytes, 1)
    if step >= count:
        target.copy_(source)
        return
    for start in range(0, count, step):
        target[start : start + step].copy_(source[start : start + step])


def split_channels(shard: Shard, count: int, format: Format | None) -> Split:
    """Divide an MLP's inner channels, the inputs of a down projection stored in `format`."""
    # Even floats are divided in runs of 32, which keeps their rows aligned in memory.
    run = max(format.group_size if format else 0, NIBBLE_RUN)
    shortest = NIBBLE_RUN if format and format.codes_per_byte == 2 else 1
    # With fewer groups than ranks, several ranks share a group and each copies its scale.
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
        # Only rank 0 is checked before the start. If its span's length divides the group, the
        # other ranks' spans do not straddle two groups either.
        is_inside = size % len(span) == 0 or span.stop == inputs.whole
        if not (is_whole or (is_inside and span.start // size == (span.stop - 1) // size)):
            raise CannotSplit(f"{name} would be cut inside its groups of {size} weights")
    if len(span) % format.codes_per_byte:
        raise CannotSplit(f"{name} would be cut inside a byte")


def cut(value: Matrix, shape: Sequence[Width]) -> Matrix:
    """This rank's part of `value`. What it leaves of a mapped file is never read."""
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

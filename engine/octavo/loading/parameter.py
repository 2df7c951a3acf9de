"""The place of one checkpoint tensor in the model, and the way from the file into it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.distributed.shard import Width, held, whole
from octavo.loading.cutting import cut
from octavo_kernels import Matrix, Quantized, dequantized

Convert = Callable[[Tensor], Tensor]

_COPIED_BYTES = 64 << 20
_DUMMY_SCALE = 2.0**-18


class Parameter(NamedTuple):
    shape: tuple[Width, ...]
    target: Matrix  # as many elements as this rank holds of `shape`
    convert: Convert | None
    rounded: bool = False  # to FP8, at load
    transposed: bool = False  # the checkpoint has the last two dimensions the other way round
    sorts_inputs: bool = False  # the layer puts its inputs in the order of their groups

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
        # A row's scale comes from all of it, so that each rank has the codes that one would have.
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
            codes &= 0xFE if format.element == "fp8" else 0xFF  # FP8's NaNs are odd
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
    """A few rows or experts at a time, since reordering codes takes several times their size."""
    count = target.shape[0]
    step = max(_COPIED_BYTES * count // target.nbytes, 1)
    if step >= count:
        target.copy_(source)
        return
    for start in range(0, count, step):
        target[start : start + step].copy_(source[start : start + step])

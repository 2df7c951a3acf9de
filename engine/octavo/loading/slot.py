"""The place of one checkpoint tensor in the model, and the way from the file into it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.loading.cutting import cut
from octavo.loading.shard import Width, held, whole
from octavo_kernels import Quantized
from octavo_kernels.dense.quantized import Matrix, plain

Convert = Callable[[Tensor], Tensor]


class Slot(NamedTuple):
    shape: tuple[Width, ...]
    target: Matrix  # as many elements as this rank holds of `shape`
    convert: Convert | None
    share: float  # of the tokens that use it
    rounded: bool = False  # to FP8, at load
    transposed: bool = False  # the checkpoint has the last two dimensions the other way round

    @property
    def stored_shape(self) -> tuple[int, ...]:
        sizes = tuple(map(whole, self.shape))
        return (*sizes[:-2], sizes[-1], sizes[-2]) if self.transposed else sizes

    @property
    def is_bias(self) -> bool:
        """A router's would send every token to the same experts. Norms are never views."""
        return isinstance(self.target, Tensor) and self.target.ndim == 1 and self.target._is_view()

    @property
    def takes_floats(self) -> bool:
        return isinstance(self.target, Quantized) or self.target.is_floating_point()

    def fill(self, value: Matrix) -> None:
        target, convert = self.target, self.convert or (lambda same: same)
        device = target.codes.device if isinstance(target, Quantized) else target.device
        if self.transposed:
            value = plain(value, torch.float32).mT
        # A row's scale comes from all of it, so that each rank has the codes that one would have.
        value = cut(value, self.shape[:-1] if self.rounded else self.shape)
        if isinstance(value, Quantized) and isinstance(target, Quantized) and not self.rounded:
            target.copy_(value.map(convert))
            return
        if isinstance(value, Quantized):
            value = Quantized(value.codes.to(device), value.scales.to(device))
            value = value.dequantize(torch.float32)
        if self.convert or self.rounded or self.transposed:
            exact = value.ndim <= 1 and value.is_floating_point()
            value = convert(value.to(device, torch.float32 if exact else None))
        if self.rounded:
            value = cut(Quantized.nearest(value), (*map(held, self.shape[:-1]), self.shape[-1]))
        if isinstance(target, Quantized):
            assert isinstance(value, Quantized)
            target.codes.copy_(value.codes)
            target.scales.copy_(value.scales)
        else:
            target.copy_(plain(value, target.dtype).reshape(target.shape))

    def fill_randomly(self, generator: torch.Generator) -> None:
        if isinstance(target := self.target, Quantized):
            format = target.format
            codes = target.codes.view(torch.uint8).random_(generator=generator)
            codes &= 0xFE if format.element == "fp8" else 0xFF  # FP8's NaNs are odd
            target.scales.fill_(127 - 12 if format.scale_type == "e8m0" else 2.0**-18)
            if target.zeros is not None:
                target.zeros.fill_(8)
        elif target.is_floating_point() and not self.is_bias:
            target.uniform_(-1e-3, 1e-3, generator=generator)
        else:
            target.zero_()

"""Weights held as codes, with the scales that give them their values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_tensor
from octavo_kernels.dense.formats import NIBBLE_RUN, Format
from octavo_kernels.fp8 import FP8, FP8_MAX, to_fp8_twin

_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Quantized:
    """Matrices [..., out, in]. Every row has scales of its own, so rows stack and move freely.

    `Format.row_layout` gives the tensors' sizes. `format` may be left out for MXFP4, and for FP8
    by row or in blocks of 128.
    """

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        format: Format | None = None,
        zeros: Tensor | None = None,
        row_scales: Tensor | None = None,
    ) -> None:
        if format is None and codes.dtype == FP8:
            format = Format.FP8_ROWS if scales.size(-1) == 1 else Format.FP8_BLOCKS
        self.format = format or Format.MXFP4
        self.codes, self.scales, self.zeros, self.row_scales = codes, scales, zeros, row_scales

    @classmethod
    def empty(cls, format: Format, shape: tuple[int, ...], device: torch.device) -> Quantized:
        parts = {
            part: torch.empty(*shape[:-1], width, dtype=dtype, device=device)
            for part, (width, dtype) in format.row_layout(shape[-1]).items()
        }
        return cls(format=format, **parts)

    @classmethod
    def nearest(cls, matrix: Tensor) -> Quantized:
        """FP8, scaled so that each row's largest weight has the largest code."""
        largest = matrix.abs().amax(-1, keepdim=True).float()
        scales = (largest / FP8_MAX).clamp_(min=torch.finfo(torch.float32).tiny)
        return cls(to_fp8_twin(matrix / scales), scales, Format.FP8_ROWS)

    @property
    def parts(self) -> dict[str, Tensor]:
        names = "codes", "scales", "zeros", "row_scales"
        return {name: part for name in names if (part := getattr(self, name)) is not None}

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, width = self.codes.shape
        return *outer, width * self.format.codes_per_byte

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def map(self, function: Callable[[Tensor], Tensor]) -> Quantized:
        """Apply to each tensor a function that selects, orders or moves whole rows."""
        parts = {
            # Few of PyTorch's ops take FP8.
            name: function(part.view(torch.uint8)).view(FP8)
            if part.dtype == FP8
            else function(part)
            for name, part in self.parts.items()
        }
        return Quantized(format=self.format, **parts)

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Quantized:
        """Select matrices or rows."""
        return Quantized(format=self.format, **{n: part[index] for n, part in self.parts.items()})

    def copy_(self, source: Quantized) -> Quantized:
        """Take the values of `source`, whose 4-bit codes may be in the other order."""
        for name, part in self.parts.items():
            part.copy_(source.parts[name])
        if source.format.interleaved != self.format.interleaved:
            self.codes.copy_(_reordered(self.codes, self.format.interleaved))
        return self

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        format, width = self.format, self.shape[-1]

        def for_each_weight(groups: Tensor) -> Tensor:
            if not format.group_size:
                return groups
            return groups.repeat_interleave(format.group_size, -1)[..., :width]

        codes = _reordered(self.codes, False) if format.interleaved else self.codes
        if format.codes_per_byte == 2:
            codes = _nibbles(codes)
        if format.element == "fp4":
            sizes = torch.tensor(_FP4_SIZES, device=codes.device)
            values = torch.cat([sizes, -sizes])[codes.int()]
        else:
            values = codes.float()
        if self.zeros is not None:
            values -= for_each_weight(self.zeros)
        elif format.element in ("int8", "int4"):
            values -= 128 if format.element == "int8" else 8
        scales = self.scales.float()
        if format.scale_type == "e8m0":
            scales = (scales - 127).exp2()
        if self.row_scales is not None:
            scales = scales * self.row_scales
        return values.mul_(for_each_weight(scales)).to(dtype)


Matrix = Tensor | Quantized


def is_interleaved(weight: Matrix) -> bool:
    return isinstance(weight, Quantized) and weight.format.interleaved


def quickest_format(
    format: Format, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Format:
    """`format`, in the order of codes that is quickest for activations of `dtype`."""
    return replace(format, interleaved=_can_interleave(format, shape, dtype, device))


def _can_interleave(
    format: Format, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> bool:
    gpu = launching.gpu_of(device)
    dtypes = {"fp4": [torch.bfloat16], "int4": [torch.bfloat16, torch.float16]}
    return (
        gpu is not None
        and gpu.runs_hopper_kernels
        and dtype in dtypes.get(format.element, ())
        and shape[-1] % NIBBLE_RUN == shape[-2] % 16 == 0
    )


def _nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def _reordered(codes: Tensor, interleaved: bool) -> Tensor:
    """4-bit codes in the other order."""
    runs = _nibbles(codes).unflatten(-1, (-1, 4, 8) if interleaved else (-1, 8, 4))
    nibbles = runs.mT.flatten(-3)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def check_matrix(name: str, matrix: Matrix, shape: tuple[int, ...], like: Tensor) -> None:
    """`matrix` has this shape, and can multiply `like`. Twins take any strides."""
    gpu = launching.gpu_of(like.device)
    strided = 0 if gpu else len(shape)
    if not isinstance(matrix, Quantized):
        check_tensor(name, matrix, shape, like.dtype, like.device, strided_dims=strided)
        return
    format, layout = matrix.format, matrix.format.row_layout(shape[-1])
    if format.codes_per_byte == 2 and shape[-1] % 16:
        raise ValueError(f"{name} must be a multiple of 16 wide, not {shape[-1]}")
    if gpu and format.interleaved and not _can_interleave(format, shape, like.dtype, like.device):
        raise ValueError(f"{name} must not be interleaved for this shape, dtype and device")
    if matrix.parts.keys() != layout.keys():
        raise ValueError(f"{name} must have just {', '.join(layout)} in its format")
    for part, (width, dtype) in layout.items():
        wanted, tensor = (*shape[:-1], width), matrix.parts[part]
        check_tensor(f"{name}.{part}", tensor, wanted, dtype, like.device, strided_dims=strided)


def dequantized(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize(dtype)

"""Weights held as FP8 or MXFP4 codes, with the scales that give them their values."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_tensor
from octavo_kernels.fp8 import FP8, FP8_MAX, to_fp8_twin

FP8_BLOCK, MXFP4_BLOCK = 128, 32
_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Format(Enum):
    """How a row of `width` weights is held."""

    FP8_ROWS = "fp8 rows"  # E4M3 [width], and one float32 scale
    FP8_BLOCKS = "fp8 blocks"  # E4M3 [width], and a float32 scale for each 128
    MXFP4 = "mxfp4"  # uint8 [width / 2], low half first, and a uint8 exponent for each 32


@dataclass(frozen=True)
class Quantized:
    """Matrices [..., out, in]. Every row has scales of its own, so rows stack and move freely."""

    codes: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, format: Format, shape: tuple[int, ...], device: torch.device) -> Quantized:
        codes, scales = (
            torch.empty(*shape[:-1], width, dtype=dtype, device=device)
            for width, dtype in _row_layout(format, shape[-1])
        )
        return cls(codes, scales)

    @classmethod
    def nearest(cls, matrix: Tensor) -> Quantized:
        """FP8, scaled so that each row's largest weight has the largest code."""
        largest = matrix.abs().amax(-1, keepdim=True).float()
        scales = (largest / FP8_MAX).clamp_(min=torch.finfo(torch.float32).tiny)
        return cls(to_fp8_twin(matrix / scales), scales)

    @property
    def format(self) -> Format:
        if self.codes.dtype == torch.uint8:
            return Format.MXFP4
        return Format.FP8_ROWS if self.scales.size(-1) == 1 else Format.FP8_BLOCKS

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, width = self.codes.shape
        return *outer, 2 * width if self.format is Format.MXFP4 else width

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Quantized:
        """Select matrices or rows."""
        return Quantized(self.codes[index], self.scales[index])

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.format is Format.MXFP4:
            sizes = torch.tensor(_FP4_SIZES, device=self.codes.device)
            halves = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(-2)
            values = torch.cat([sizes, -sizes])[halves.int()]
            scales = (self.scales.float() - 127).exp2().repeat_interleave(MXFP4_BLOCK, -1)
        else:
            values, scales = self.codes.float(), self.scales
            if self.format is Format.FP8_BLOCKS:
                scales = scales.repeat_interleave(FP8_BLOCK, -1)[..., : values.size(-1)]
        return values.mul_(scales).to(dtype)


Matrix = Tensor | Quantized


def check_matrix(name: str, matrix: Matrix, shape: tuple[int, ...], like: Tensor) -> None:
    """`matrix` has this shape, and can multiply `like`. Twins take any strides."""
    strided = 0 if launching.describe(like.device) else len(shape)
    if isinstance(matrix, Tensor):
        check_tensor(name, matrix, shape, like.dtype, like.device, strided_dims=strided)
        return
    if matrix.format is Format.MXFP4 and shape[-1] % MXFP4_BLOCK:
        raise ValueError(f"{name} must be a multiple of {MXFP4_BLOCK} wide, not {shape[-1]}")
    layout = _row_layout(matrix.format, shape[-1])
    for part, (width, dtype) in zip(("codes", "scales"), layout, strict=True):
        wanted, tensor = (*shape[:-1], width), getattr(matrix, part)
        check_tensor(f"{name}.{part}", tensor, wanted, dtype, like.device, strided_dims=strided)


def plain(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize(dtype)


def _row_layout(format: Format, width: int) -> list[tuple[int, torch.dtype]]:
    """The count and type of a row's codes, then of its scales."""
    if format is Format.MXFP4:
        return [(width // 2, torch.uint8), (width // MXFP4_BLOCK, torch.uint8)]
    blocks = launching.ceil_div(width, FP8_BLOCK) if format is Format.FP8_BLOCKS else 1
    return [(width, FP8), (blocks, torch.float32)]

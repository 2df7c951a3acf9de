"""FP8 E4M3 inside kernels, which see such tensors as bytes: Ampere has no type for them."""

from __future__ import annotations

import torch
from torch import Tensor

from octavo_kernels.language import tl, triton

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
_MAX = tl.constexpr(FP8_MAX)


def to_fp8_twin(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """The values of uint8 codes, exactly, in float16."""
    if tl.target_info.cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # the same bits in a float16 are worth 2^-8 as much
        bits = codes.to(tl.uint16)
        bits = (bits & 0x80) << 8 | (bits & 0x7F) << 7
        values = (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0).to(tl.float16)
    return values


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """The uint8 codes nearest to float32 values, ties to even. Larger ones become 448."""
    if tl.target_info.cuda_capability_geq(8, 9):
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), _MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        # Beside 2^14 a float32 has steps of 2^-9, as the subnormal codes do.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
        codes = (tl.where(size < 2.0**-6, subnormal, normal) | sign).to(tl.uint8)
    return codes

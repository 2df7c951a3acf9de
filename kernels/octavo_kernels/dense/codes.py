"""Reads weights inside kernels, in any format.

`BLOCK` is how many weights of a row share a scale: 0 if all do or there is none, and 32 only
for MXFP4, whose bytes hold two weights.
"""

from __future__ import annotations

from torch import Tensor

from octavo_kernels.dense.quantized import FP8_BLOCK, MXFP4_BLOCK, Format, Matrix
from octavo_kernels.fp8 import from_fp8
from octavo_kernels.language import tl, triton

_BLOCKS = {Format.FP8_ROWS: 0, Format.FP8_BLOCKS: FP8_BLOCK, Format.MXFP4: MXFP4_BLOCK}
_PACKED = tl.constexpr(MXFP4_BLOCK)


def unpack(matrix: Matrix) -> tuple[Tensor, Tensor | None, int]:
    """A kernel's `weight`, `scales` and `BLOCK`."""
    if isinstance(matrix, Tensor):
        return matrix, None, 0
    return matrix.codes, matrix.scales, _BLOCKS[matrix.format]


@triton.jit
def load_codes(
    weight: tl.tensor, rows: tl.tensor, start: tl.tensor,
    IN: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr,
    RUN: tl.constexpr, EVICTION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`DEPTH` weights of each row from `start` on, zero past `IN`. A thread takes `RUN` at most."""
    PER_CODE: tl.constexpr = 2 if BLOCK == _PACKED else 1
    places = start // PER_CODE + tl.max_contiguous(tl.arange(0, DEPTH // PER_CODE), RUN // PER_CODE)
    source = weight + rows.to(tl.int64)[:, None] * (IN // PER_CODE) + places[None, :]
    if IN % DEPTH == 0:
        codes = tl.load(source, eviction_policy=EVICTION)
    else:
        codes = tl.load(source, places[None, :] < IN // PER_CODE, 0, eviction_policy=EVICTION)
    return codes


@triton.jit
def code_values(codes: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """In float32, and not yet multiplied by what `load_scales` gives."""
    if BLOCK == _PACKED:
        low, high = _as_fp8(codes)
        codes = tl.interleave(low, high)
    return (from_fp8(codes) if codes.dtype == tl.uint8 else codes).to(tl.float32)


@triton.jit
def _as_fp8(codes: tl.tensor) -> tl.tuple:
    """The low and the high FP4 code of each byte, as FP8 codes that are worth 1/64 as much."""
    if tl.target_info.cuda_capability_geq(8, 0):  # the same, on four bytes at once
        low, high = tl.inline_asm_elementwise(
            """{ .reg .b32 size, sign;
            shl.b32 size, $2, 2; shl.b32 sign, $2, 4; and.b32 sign, sign, 0x80808080;
            lop3.b32 $0, size, 0x1C1C1C1C, sign, 0xEA;
            shr.b32 size, $2, 2; and.b32 sign, $2, 0x80808080;
            lop3.b32 $1, size, 0x1C1C1C1C, sign, 0xEA; }""",
            "=&r,=&r,r", [codes], (tl.uint8, tl.uint8), is_pure=True, pack=4,
        )  # fmt: skip
    else:
        low, high = codes << 2 & 0x1C | codes << 4 & 0x80, codes >> 2 & 0x1C | codes & 0x80
    return low, high


@triton.jit
def load_scales(
    scales: tl.tensor, rows: tl.tensor, channels: tl.tensor, IN: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The float32 factors of the weights at `rows` and `channels`, which broadcast together."""
    PER_ROW: tl.constexpr = (IN + BLOCK - 1) // BLOCK
    found = tl.load(
        scales + rows.to(tl.int64) * PER_ROW + tl.minimum(channels // BLOCK, PER_ROW - 1)
    )
    if BLOCK == _PACKED:
        found = ((found.to(tl.int32) + 6) << 23).to(tl.float32, bitcast=True)
    return found

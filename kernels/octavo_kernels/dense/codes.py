"""Reads weights inside kernels, in any format.

A kernel is given a matrix as `weight`, `scaling` and `FORMAT`, which is None for plain floats.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels.dense.formats import Format
from octavo_kernels.dense.quantized import Matrix
from octavo_kernels.fp8 import FP8, from_fp8
from octavo_kernels.language import tl, triton


class Scaling(NamedTuple):
    """What a format lacks is None."""

    groups: Tensor | None = None  # scales that change along a row
    zeros: Tensor | None = None
    rows: Tensor | None = None  # scales that can wait until a row is summed


def unpack(matrix: Matrix) -> tuple[Tensor, Scaling, Format | None]:
    if isinstance(matrix, Tensor):
        return matrix, Scaling(), None
    scales = matrix.scales.view(torch.uint8) if matrix.scales.dtype == FP8 else matrix.scales
    if matrix.format.group_size:
        return matrix.codes, Scaling(scales, matrix.zeros, matrix.row_scales), matrix.format
    return matrix.codes, Scaling(None, matrix.zeros, scales), matrix.format


@triton.jit
def load_codes(
    weight: tl.tensor, rows: tl.tensor, start: tl.tensor,
    IN: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr,
    RUN: tl.constexpr, EVICTION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`DEPTH` codes of each row from `start` on, zero past `IN`. A thread takes `RUN` at most."""
    PER_BYTE: tl.constexpr = 1 if FORMAT is None else FORMAT.codes_per_byte
    places = start // PER_BYTE + tl.max_contiguous(tl.arange(0, DEPTH // PER_BYTE), RUN // PER_BYTE)
    source = weight + rows.to(tl.int64)[:, None] * (IN // PER_BYTE) + places[None, :]
    if IN % DEPTH == 0:
        codes = tl.load(source, eviction_policy=EVICTION)
    else:
        codes = tl.load(source, places[None, :] < IN // PER_BYTE, 0, eviction_policy=EVICTION)
    return codes


@triton.jit
def code_values(codes: tl.tensor, zeros: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """In float32, and not yet multiplied by their scales. `zeros` are from `load_group_terms`."""
    if FORMAT is None:
        values = codes.to(tl.float32)
    elif FORMAT.element == "fp8":
        values = from_fp8(codes).to(tl.float32)
    elif FORMAT.element == "fp4":
        low, high = _as_fp8(codes)
        values = from_fp8(_in_order(low, high, FORMAT)).to(tl.float32)
    else:
        if FORMAT.element == "int4":
            codes = _in_order(codes & 15, codes >> 4, FORMAT)
        values = _above_2_23(codes)
        if FORMAT.has_zeros:
            values = (by_group(values, zeros) - _above_2_23(zeros)[:, :, None]).reshape(
                values.shape
            )
        else:
            values -= 2.0**23 + (8 if FORMAT.element == "int4" else 128)
    return values


@triton.jit
def _in_order(low: tl.tensor, high: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The low and the high 4-bit code of each byte, as rows in the order of their weights."""
    codes = tl.interleave(low, high)
    if FORMAT.interleaved:
        words = codes.reshape(codes.shape[0], codes.shape[1] // 32, 8, 4)
        codes = words.permute(0, 1, 3, 2).reshape(codes.shape)
    return codes


@triton.jit
def by_group(values: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """`values` [rows, depth] as [rows, groups, members], for `terms` [rows, groups]."""
    return values.reshape(values.shape[0], terms.shape[1], values.shape[1] // terms.shape[1])


@triton.jit
def _above_2_23(integers: tl.tensor) -> tl.tensor:
    """As float32, plus 2^23. This takes one quick instruction, and a conversion a slow one."""
    return (integers.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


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
def load_group_terms(
    scaling: Scaling, rows: tl.tensor, groups: tl.tensor, IN: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    """The scales and zeros, as stored, at `rows` and `groups`, which broadcast together.

    Those past the end of a row are 0, as are those that the format lacks.
    """
    scales, zeros = 0, 0
    if FORMAT is not None:
        PER_ROW: tl.constexpr = (IN - 1) // (FORMAT.group_size or IN) + 1
        places = rows.to(tl.int64) * PER_ROW + groups
        if scaling.groups is not None:
            scales = tl.load(scaling.groups + places, groups < PER_ROW, 0)
        if scaling.zeros is not None:
            zeros = tl.load(scaling.zeros + places, groups < PER_ROW, 0)
    return scales, zeros


@triton.jit
def group_of(channels: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = 0 if FORMAT is None else FORMAT.group_size
    return channels // SIZE if SIZE else channels * 0


@triton.jit
def scale_values(scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The float32 factors that stored scales give to `code_values`."""
    if FORMAT.scale_type == "e8m0":
        factors = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif FORMAT.scale_type == "e4m3":
        factors = from_fp8(scales).to(tl.float32)
    else:
        factors = scales.to(tl.float32)
    return factors * 64.0 if FORMAT.element == "fp4" else factors


@triton.jit
def decoded(codes: tl.tensor, terms: tl.tuple, FORMAT: tl.constexpr) -> tl.tensor:
    """The float32 weights of `codes` [rows, depth] and their groups' terms, but for row scales."""
    values = code_values(codes, terms[1], FORMAT)
    if FORMAT.group_size:
        factors = scale_values(terms[0], FORMAT)
        values = (by_group(values, factors) * factors[:, :, None]).reshape(values.shape)
    return values

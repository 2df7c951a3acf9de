"""DeepSeek-V4's two roundings. Each scales a block of channels by a power of two.

A packed row holds FP8 codes for all but its rotated tail, then the tail as it is, then one
exponent byte for each 64 codes. The tail and the next row begin at multiples of 16 bytes.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_activations
from octavo_kernels.fp8 import FP8, FP8_MAX, from_fp8, to_fp8, to_fp8_twin
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel
from octavo_kernels.launching import padded_width
from octavo_kernels.type_checks import checks_classes

# A block of channels is scaled so that its peak, or the floor if that is more, fits in the format.
_FP8_BLOCK, _FP8_MAX, _FP8_FLOOR = tl.constexpr(64), tl.constexpr(FP8_MAX), tl.constexpr(1e-4)
_FP4_BLOCK, _FP4_MAX, _FP4_FLOOR = tl.constexpr(32), tl.constexpr(6.0), tl.constexpr(6 * 2.0**-126)
_ROWS_PER_PROGRAM = 32
INDEXER_WIDTHS = (32, 64, 128)


class Packing(NamedTuple):
    """Where the parts of a packed row lie, in bytes, and the tiles that hold them."""

    codes: tl.constexpr
    rotated: tl.constexpr
    tail_at: tl.constexpr
    exponents_at: tl.constexpr
    row_bytes: tl.constexpr
    block: tl.constexpr
    tail_block: tl.constexpr

    @classmethod
    @cache
    def of(cls, width: int, rotated_dim: int, dtype: torch.dtype) -> Packing:
        if not 0 <= rotated_dim <= width:
            raise ValueError(f"rotated_dim must be from 0 to {width}, not {rotated_dim}")
        codes = width - rotated_dim
        tail_at = 16 * launching.ceil_div(codes, 16)
        exponents_at = tail_at + rotated_dim * dtype.itemsize
        end = exponents_at + launching.ceil_div(codes, _FP8_BLOCK.value)
        row_bytes = 16 * launching.ceil_div(end, 16)
        blocks = padded_width(width), padded_width(rotated_dim)
        return cls(codes, rotated_dim, tail_at, exponents_at, row_bytes, *blocks)

    def for_kernel(self) -> Packing:
        return Packing(*map(tl.constexpr, self))


@checks_classes
def packed_row_bytes(width: int, rotated_dim: int, dtype: torch.dtype) -> int:
    """The width of a uint8 pool for rows of `width` channels, the last `rotated_dim` in `dtype`."""
    return Packing.of(width, rotated_dim, dtype).row_bytes


def pack_rows_twin(x: Tensor, packing: Packing) -> Tensor:
    body, tail = x.split_with_sizes([packing.codes, packing.rotated], 1)
    size = _FP8_BLOCK.value
    blocks = F.pad(body.float(), (0, -packing.codes % size)).unflatten(1, (-1, size))
    exponents = _exponents_twin(blocks, FP8_MAX, _FP8_FLOOR.value)
    codes = to_fp8_twin(blocks / _powers_twin(exponents)).flatten(1)[:, : packing.codes]
    packed = x.new_zeros(len(x), packing.row_bytes, dtype=torch.uint8)
    packed[:, : packing.codes] = codes.view(torch.uint8)
    packed[:, packing.tail_at : packing.exponents_at].view(x.dtype).copy_(tail)
    packed[:, packing.exponents_at :][:, : exponents.size(1)] = exponents[..., 0]
    return packed


@checks_classes
def unpack_rows(packed: Tensor, width: int, rotated_dim: int, dtype: torch.dtype) -> Tensor:
    """The values [..., width] that attention reads from packed rows [..., bytes]."""
    packing, size = Packing.of(width, rotated_dim, dtype), _FP8_BLOCK.value
    if packed.dtype != torch.uint8 or packed.size(-1) != packing.row_bytes:
        raise ValueError(f"packed must be uint8 rows of {packing.row_bytes} bytes")
    exponents = packed[..., packing.exponents_at :][..., : launching.ceil_div(packing.codes, size)]
    scales = _powers_twin(exponents).repeat_interleave(size, -1)[..., : packing.codes]
    body = packed[..., : packing.codes].view(FP8).float() * scales
    tail = packed[..., packing.tail_at : packing.exponents_at].view(dtype)
    return torch.cat([body.to(dtype), tail], -1)


@checks_classes
def round_for_indexer(x: Tensor) -> Tensor:
    """Multiply each row of `x` [rows, width] by the Hadamard matrix and round it to FP4 values.

    The width is 32, 64 or 128. The result keeps the dtype of `x`.
    """
    check_activations("x", x)
    num_rows, width = x.shape
    if width not in INDEXER_WIDTHS:
        raise ValueError(f"x must be 32, 64 or 128 wide, not {width}")
    gpu = launching.gpu_of(x.device)
    if gpu is None or not num_rows:
        return _round_for_indexer_twin(x)
    out = x.new_empty(x.shape)
    launching.launch(
        _round_for_indexer_kernel, gpu, (launching.ceil_div(num_rows, _ROWS_PER_PROGRAM),),
        x, x.stride(0), out, num_rows, WIDTH=width, ROWS=_ROWS_PER_PROGRAM, num_warps=8,
    )  # fmt: skip
    return out


def _round_for_indexer_twin(x: Tensor) -> Tensor:
    turned = x.float()
    for _ in range(x.size(1).bit_length() - 1):
        even, odd = turned[:, 0::2], turned[:, 1::2]
        turned = torch.cat([even + odd, even - odd], 1)
    blocks = (turned * x.size(1) ** -0.5).unflatten(1, (-1, _FP4_BLOCK.value))
    scales = _powers_twin(_exponents_twin(blocks, _FP4_MAX.value, _FP4_FLOOR.value))
    sizes = blocks.abs() / scales
    steps = scales * torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
    return ((blocks / steps).round() * steps).flatten(1).to(x.dtype)


def _exponents_twin(blocks: Tensor, largest: float, floor: float) -> Tensor:
    peaks = blocks.abs().amax(-1, keepdim=True).clamp(min=floor)
    bits = torch.tensor(largest).view(torch.int32).item()
    return ((peaks.view(torch.int32) - bits + 0x7FFFFF) >> 23) + 127


def _powers_twin(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)


@triton.jit
def _exponents(blocks: tl.tensor, LARGEST: tl.constexpr, FLOOR: tl.constexpr) -> tl.tensor:
    """127 + ceil(log2(peak / largest)), from the floats' bits, where no logarithm can misround."""
    peaks = tl.maximum(tl.max(tl.abs(blocks), -1, keep_dims=True), FLOOR)
    largest = tl.full((), LARGEST, tl.float32).to(tl.int32, bitcast=True)
    return ((peaks.to(tl.int32, bitcast=True) - largest + 0x7FFFFF) >> 23) + 127


@triton.jit
def _powers(exponents: tl.tensor) -> tl.tensor:
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def pack_row(source: tl.tensor, target: tl.tensor, PACKING: tl.constexpr) -> None:
    SIZE: tl.constexpr = min(_FP8_BLOCK, PACKING.block)
    blocks = tl.arange(0, PACKING.block // SIZE)[:, None]
    channels = blocks * SIZE + tl.arange(0, SIZE)[None, :]
    body = tl.load(source + channels, channels < PACKING.codes, 0.0).to(tl.float32)
    exponents = _exponents(body, _FP8_MAX, _FP8_FLOOR)
    tl.store(target + channels, to_fp8(body * _powers(254 - exponents)), channels < PACKING.codes)
    tl.store(target + PACKING.exponents_at + blocks, exponents, blocks * SIZE < PACKING.codes)
    lanes = tl.arange(0, PACKING.tail_block)
    tail = tl.load(source + PACKING.codes + lanes, lanes < PACKING.rotated)
    tl.store((target + PACKING.tail_at).to(source.dtype) + lanes, tail, lanes < PACKING.rotated)


@triton.jit
def load_packed(
    rows: tl.tensor, wanted: tl.tensor, DTYPE: tl.constexpr, PACKING: tl.constexpr
) -> tl.tensor:
    """The tile [N, block] at the pointers `rows` [N, 1], with zeros where it is not `wanted`."""
    N: tl.constexpr = rows.shape[0]
    BLOCK: tl.constexpr = PACKING.block
    SIZE: tl.constexpr = min(_FP8_BLOCK, BLOCK)
    TAIL: tl.constexpr = PACKING.tail_block
    channels, blocks = tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK // SIZE)[None, :]
    codes = tl.load(rows + channels, wanted & (channels < PACKING.codes), 0)
    used = wanted & (blocks * SIZE < PACKING.codes)
    scales = _powers(tl.load(rows + PACKING.exponents_at + blocks, used, 0))
    body = tl.reshape(from_fp8(codes), (N, BLOCK // SIZE, SIZE)) * scales[:, :, None]
    # Repeated across the tile, the tail lies in its place once.
    lanes = (tl.arange(0, TAIL)[None, :] + (BLOCK - PACKING.codes) % TAIL) % TAIL
    tails = (rows + PACKING.tail_at).to(tl.pointer_type(DTYPE))
    tail = tl.load(tails + lanes, wanted & (lanes < PACKING.rotated), 0.0)
    repeated = tl.reshape(tl.broadcast_to(tail[:, None, :], (N, BLOCK // TAIL, TAIL)), (N, BLOCK))
    in_tail = (channels >= PACKING.codes) & (channels < PACKING.codes + PACKING.rotated)
    return tl.where(in_tail, repeated, tl.reshape(body, (N, BLOCK)).to(DTYPE))


@triton.jit(do_not_specialize=["num_rows"])
def _round_for_indexer_kernel(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, num_rows: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, WIDTH)
    parity = channels[:, None] & channels[None, :]
    for fold in tl.static_range(3):
        parity ^= parity >> (4 >> fold)
    hadamard = (1 - 2 * (parity & 1)).to(tl.float32).to(x.dtype.element_ty)
    wait_for_previous_kernel(PDL)

    tile = tl.load(x + rows * x_stride + channels[None, :], rows < num_rows, 0.0)
    turned = tl.dot(tile, hadamard, input_precision="ieee") * WIDTH**-0.5
    blocks = tl.reshape(turned, (ROWS, WIDTH // _FP4_BLOCK, _FP4_BLOCK))
    exponents = _exponents(blocks, _FP4_MAX, _FP4_FLOOR)
    sizes = tl.abs(blocks) * _powers(254 - exponents)
    # FP4's steps are 0.5, 1 and 2. Adding 2^23 steps makes float32 round to a whole step.
    anchors = tl.where(sizes < 2, 2.0**22, tl.where(sizes < 4, 2.0**23, 2.0**24))
    sizes = (sizes + anchors - anchors) * _powers(exponents)
    rounded = tl.reshape(tl.where(blocks < 0, -sizes, sizes), (ROWS, WIDTH))
    tl.store(out + rows * WIDTH + channels[None, :], rounded, rows < num_rows)

"""RoPE's rotation, for every kernel and twin that applies it.

In the subroutines, a tile has a row for each head. `heads` [rows, 1] points at each head's first
channel, and `live` [rows, 1] says which rows exist. Tiles are fp32, and zero where they are padded.
"""

from __future__ import annotations

import torch
from torch import Tensor

from octavo_kernels.checks import check_tensor
from octavo_kernels.fp8 import to_fp8
from octavo_kernels.language import tl, triton


def check_angles(angles: Tensor, head_dim: int, device: torch.device) -> int:
    """Return how many channels the table rotates."""
    check_tensor("angles", angles, (None, None), torch.float32, device)
    if (rotated := angles.size(1)) % 2 or not 0 < rotated <= head_dim:
        raise ValueError(f"angles must have an even width from 2 to {head_dim}, not {rotated}")
    if not angles.size(0):
        raise ValueError("angles must hold at least one position")
    return rotated


def angles_at(angles: Tensor, positions: Tensor) -> Tensor:
    """The table's rows, for the twins: on a CPU the positions can be checked."""
    try:
        return angles.index_select(0, positions)
    except (IndexError, RuntimeError):
        raise ValueError(f"positions must be from 0 to {len(angles) - 1}, as angles has") from None


def rotate_twin(x: Tensor, angles: Tensor, adjacent: bool, last: bool = False) -> Tensor:
    """Rotate `x` [tokens, heads, width] by each token's `angles` [tokens, R], giving fp32."""
    out, half = x.to(torch.float32, copy=True), angles.size(1) // 2
    pairs = out.narrow(2, -2 * half if last else 0, 2 * half)
    pairs = pairs.unflatten(2, (half, 2)).mT if adjacent else pairs.unflatten(2, (2, half))
    cos, sin = angles.view(-1, 2, 1, 1, half).unbind(1)
    swapped = pairs.flip(2).mul_(torch.cat([-sin, sin], 2))
    pairs.mul_(cos).add_(swapped)  # unfused, so that it rounds as transformers does
    return out


@triton.jit
def turn(first: tl.tensor, second: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    return first * cos - second * sin, first * sin + second * cos


@triton.jit
def load_angles(
    angles: tl.tensor, position: tl.tensor, live: tl.tensor, ROTATED: tl.constexpr
) -> tl.tuple:
    """Cosines and sines from a table. `position` and `live` are scalars, or one for each row."""
    return load_pairs(angles + position.to(tl.int64) * ROTATED, live, ROTATED, False)


@triton.jit
def load_pairs(
    heads: tl.tensor, live: tl.tensor, ROTATED: tl.constexpr, ADJACENT: tl.constexpr
) -> tl.tuple:
    """The first and the second channel of each pair."""
    if ADJACENT:
        both = load_channels(heads, live, ROTATED)
        first, second = tl.split(tl.reshape(both, (both.shape[0], both.shape[1] // 2, 2)))
    else:
        first = load_channels(heads, live, ROTATED // 2)
        second = load_channels(heads + ROTATED // 2, live, ROTATED // 2)
    return first, second


@triton.jit
def store_pairs(
    heads: tl.tensor, first: tl.tensor, second: tl.tensor, live: tl.tensor,
    ROTATED: tl.constexpr, ADJACENT: tl.constexpr,
) -> None:  # fmt: skip
    if ADJACENT:
        store_channels(heads, tl.interleave(first, second), live, ROTATED)
    else:
        store_channels(heads, first, live, ROTATED // 2)
        store_channels(heads + ROTATED // 2, second, live, ROTATED // 2)


@triton.jit
def load_channels(heads: tl.tensor, live: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    return tl.load(heads + channels, live & (channels < COUNT), 0.0).to(tl.float32)


@triton.jit
def store_channels(heads: tl.tensor, x: tl.tensor, live: tl.tensor, COUNT: tl.constexpr) -> None:
    """Bytes are taken to be FP8."""
    channels = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    if heads.dtype.element_ty == tl.uint8:
        x = to_fp8(x)
    tl.store(heads + channels, x, live & (channels < COUNT))

"""Reads tiles of one sequence and head from [tokens, heads, width], with zeros beyond them."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch import Tensor

from octavo_kernels.language import tl, triton
from octavo_kernels.launching import Gpu

with suppress(ModuleNotFoundError):  # Triton exists on Linux only
    from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices


def as_sources(gpu: Gpu, tiled: list[tuple[Tensor, int, int]]) -> list[Any]:
    """What `load_rows` takes for each (tensor, a tile's rows, a tile's width).

    Hopper's copy engine, TMA, spares the registers and instructions that addresses would take.
    """
    if gpu.architecture == 90 and tiled[0][0].itemsize == 2 and all(_aligned(x) for x, *_ in tiled):
        return [
            create_ragged_descriptor(x.transpose(0, 1), [1, rows, block], ragged_dim=1)
            for x, rows, block in tiled
        ]
    return [
        (x, x.stride(1), *map(tl.constexpr, (x.stride(0), x.size(2), rows, block)))
        for x, rows, block in tiled
    ]


def _aligned(x: Tensor) -> bool:
    steps = x.data_ptr(), x.stride(0) * x.itemsize, x.stride(1) * x.itemsize
    return x.numel() > 0 and all(step > 0 and step % 16 == 0 for step in steps)


@triton.jit
def load_rows(
    source: tl.tensor, head: tl.tensor, row: tl.tensor, first: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """Tokens from `first`, and zeros from `end`, of the sequence that begins at `row`."""
    if isinstance(source, tl.tensor_descriptor):
        outer, sequence, token = to_ragged_indices(row, end, first)
        box = source.load([outer, sequence, head, token, 0])
        tile = tl.reshape(box, box.shape[3:])
    else:
        STRIDE: tl.constexpr = source[2]
        rows, channels = tl.arange(0, source[4])[:, None], tl.arange(0, source[5])[None, :]
        start = source[0] + head.to(tl.int64) * source[1] + (row + first).to(tl.int64) * STRIDE
        inside = (rows < end - first) & (channels < source[3])
        tile = tl.load(start + (rows.to(tl.int64) * STRIDE + channels), inside, 0.0)
    return tile


@triton.jit
def store_rows(
    out: tl.tensor, head_rows: tl.tensor, live: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """`head_rows` count heads from the first token's first head."""
    channels = tl.arange(0, x.shape[1])[None, :]
    tl.store(out + head_rows[:, None] * WIDTH + channels, x, live[:, None] & (channels < WIDTH))

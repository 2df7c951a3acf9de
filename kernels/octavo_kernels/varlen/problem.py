"""One call's settings, and how its three kernels are tiled and launched."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.language import tl
from octavo_kernels.launching import padded_width
from octavo_kernels.varlen.offsets import Offsets
from octavo_kernels.varlen.rows import as_sources

Pass = Literal["forward", "queries", "keys"]  # the last two make those gradients


class Problem(NamedTuple):
    q_offsets: Offsets
    k_offsets: Offsets
    causal: bool
    end_aligned: bool
    window: int
    scale: float
    soft_cap: float


class Tile(NamedTuple):
    """A program holds `held` tokens of one side, and walks the other in steps of `step`."""

    held: int
    step: int
    num_warps: int
    num_stages: int


class KernelShape(NamedTuple):
    """What the kernels are compiled for."""

    heads: tl.constexpr
    kv_heads: tl.constexpr
    key_dim: tl.constexpr
    key_block: tl.constexpr
    value_dim: tl.constexpr
    value_block: tl.constexpr
    causal: tl.constexpr
    end_aligned: tl.constexpr
    window: tl.constexpr


def choose_tile(which: Pass, gpu: launching.Gpu, width: int, itemsize: int) -> Tile:
    """Hopper's were measured on an H100. The others fit in Ada's 99 KiB of shared memory."""
    if itemsize == 4:
        return Tile(16, 16, 4, 1) if width > 128 else Tile(32, 16, 4, 2)
    if gpu.architecture != 90:
        return Tile(32, 16, 4, 2) if width > 128 else Tile(64, 64 if width < 128 else 32, 4, 2)
    if width > 128:
        return Tile(64, 32, 4, 2)
    if which == "forward":
        return Tile(128, 64, 4, 2) if width == 128 else Tile(64, 64, 4, 3)
    return Tile(64, 64, 4, 2) if width == 128 else Tile(64, 32, 4, 3)


def launch(
    kernel: Any,
    which: Pass,
    gpu: launching.Gpu,
    problem: Problem,
    by_query: list[Tensor],
    by_key: list[Tensor],
    *others: Any,
    summaries: Tensor | None = None,
) -> None:
    """One program for each tile and head of the side that is held.

    `by_query` begins with q, and `by_key` is k and v. The kernel reads these, and then any
    `summaries` of the queries, with `load_rows`.
    """
    q, (k, v) = by_query[0], by_key
    key_block, value_block = padded_width(q.size(2)), padded_width(v.size(2))
    tile = choose_tile(which, gpu, max(key_block, value_block), q.itemsize)
    if which == "keys":
        offsets, heads, queries, keys = problem.k_offsets, k.size(1), tile.step, tile.held
    else:
        offsets, heads, queries, keys = problem.q_offsets, q.size(1), tile.held, tile.step
    if not len(tiles := offsets.tiles[tile.held]):
        return
    shape = (
        q.size(1), k.size(1), q.size(2), key_block, v.size(2), value_block,
        problem.causal, problem.end_aligned, problem.window,
    )  # fmt: skip
    tiled = [(x, queries, padded_width(x.size(2))) for x in by_query]
    tiled += [(x, keys, padded_width(x.size(2))) for x in by_key]
    if summaries is not None:
        tiled.append((summaries, queries, summaries.size(2)))
    # The kernels scale last, and work in base 2.
    cap = problem.soft_cap / problem.scale if problem.soft_cap else None
    launching.launch(
        kernel, gpu, (len(tiles) * heads,),
        *as_sources(gpu, tiled), tiles, problem.q_offsets.tensor, problem.k_offsets.tensor,
        problem.scale * math.log2(math.e), cap, *others,
        SHAPE=KernelShape(*map(tl.constexpr, shape)), HELD=tile.held, STEP=tile.step,
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip

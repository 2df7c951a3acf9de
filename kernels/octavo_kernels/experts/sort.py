"""Sorts a batch by expert on the device, and cuts each expert's run into tiles.

A pair is one token with one of its experts, numbered `token * top_k + choice`. The order within an
expert's run may differ between calls, which changes no pair's result.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.dense.gemv import load_expert
from octavo_kernels.language import let_next_kernel_start, tl, triton, wait_for_previous_kernel

_CHUNK = 1024  # pairs for a program
_CHUNKS_AT_ONCE = tl.constexpr(16)


class SortedPairs(NamedTuple):
    tokens: Tensor  # the token at each place of the sorted order
    places: Tensor  # each pair's place
    tiles: Tensor  # [most, 4]: an expert, the tile's first place, and the end of the expert's run
    num_tiles: Tensor  # [1]


def sort_pairs(chosen: Tensor, num_experts: int, tile_rows: int, gpu: launching.Gpu) -> SortedPairs:
    num_pairs, bins = chosen.numel(), launching.power_of_two(num_experts)
    num_chunks = launching.ceil_div(num_pairs, _CHUNK)
    most_tiles = num_pairs // tile_rows + min(num_experts, num_pairs)
    shapes = (num_pairs,), (num_pairs,), (most_tiles, 4), (1,)
    pairs = SortedPairs(*(chosen.new_empty(shape) for shape in shapes))
    counts = chosen.new_empty(num_chunks, bins)
    # Placing needs every chunk's counts, so only a lone chunk can do both in one launch.
    for counting, placing in [(True, True)] if num_chunks == 1 else [(True, False), (False, True)]:
        launching.launch(
            _sort_kernel, gpu, (num_chunks,), chosen, num_pairs, tile_rows, counts, *pairs,
            NUM_EXPERTS=num_experts, BINS=bins, TOP_K=chosen.size(1), CHUNK=_CHUNK,
            COUNTING=counting, PLACING=placing, num_warps=8,
        )  # fmt: skip
    return pairs


@triton.jit
def _add_up_counts(counts: tl.tensor, BINS: tl.constexpr) -> tl.tuple:
    """Each expert's pairs in all chunks, and in those before this program's."""
    totals = tl.zeros((_CHUNKS_AT_ONCE, BINS), tl.int32)
    earlier = tl.zeros((_CHUNKS_AT_ONCE, BINS), tl.int32)
    for first in range(0, tl.num_programs(0), _CHUNKS_AT_ONCE):
        chunks = first + tl.arange(0, _CHUNKS_AT_ONCE)[:, None]
        entries = counts + chunks * BINS + tl.arange(0, BINS)[None, :]
        found = tl.load(entries, chunks < tl.num_programs(0), 0)
        totals += found
        earlier += tl.where(chunks < tl.program_id(0), found, 0)
    return tl.sum(totals, 0), tl.sum(earlier, 0)


@triton.jit
def _list_tiles(
    starts: tl.tensor, totals: tl.tensor, tile_rows: tl.tensor, tiles: tl.tensor,
    num_tiles: tl.tensor,
) -> None:  # fmt: skip
    own_tiles = tl.cdiv(totals, tile_rows)
    first_tiles = tl.cumsum(own_tiles, 0) - own_tiles
    tl.store(num_tiles, tl.sum(own_tiles))
    for index in range(tl.max(own_tiles)):
        entries, listed = tiles + 4 * (first_tiles + index), index < own_tiles
        tl.store(entries, tl.arange(0, totals.shape[0]), listed)
        tl.store(entries + 1, starts + index * tile_rows, listed)
        tl.store(entries + 2, starts + totals, listed)


@triton.jit(do_not_specialize=["num_pairs", "tile_rows"])
def _sort_kernel(
    chosen: tl.tensor, num_pairs: tl.tensor, tile_rows: tl.tensor, counts: tl.tensor,
    tokens: tl.tensor, places: tl.tensor, tiles: tl.tensor, num_tiles: tl.tensor,
    NUM_EXPERTS: tl.constexpr, BINS: tl.constexpr, TOP_K: tl.constexpr, CHUNK: tl.constexpr,
    COUNTING: tl.constexpr, PLACING: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_kernel_start(PDL)
    pairs, bins = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK), tl.arange(0, BINS)
    live, own_counts = pairs < num_pairs, counts + tl.program_id(0) * BINS
    wait_for_previous_kernel(PDL)

    experts = load_expert(chosen + tl.minimum(pairs, num_pairs - 1), NUM_EXPERTS)
    if COUNTING:  # a pair's rank is how many of its chunk and expert were counted before it
        tl.store(own_counts + bins, 0)
        tl.debug_barrier()
        ranks = tl.atomic_add(own_counts + experts, 1, live, sem="relaxed")
    if COUNTING and PLACING:
        tl.debug_barrier()
        totals, earlier = tl.load(own_counts + bins, volatile=True), 0
    elif PLACING:
        ranks = tl.load(places + pairs, live)
        totals, earlier = _add_up_counts(counts, BINS)
    else:
        tl.store(places + pairs, ranks, live)
    if PLACING:
        starts = tl.cumsum(totals, 0) - totals
        found = tl.gather(starts + earlier, experts, 0) + ranks
        tl.store(places + pairs, found, live)
        tl.store(tokens + found, pairs // TOP_K, live)
        if tl.program_id(0) == 0:
            _list_tiles(starts, totals, tile_rows, tiles, num_tiles)

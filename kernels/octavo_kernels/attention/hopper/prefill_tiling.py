"""How the prefill kernel's work is cut up, and the order in which all of its warps go through it.

An item is one tile of a plan for one KV head. Its keys come in steps, the last keys first.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from octavo_kernels.attention.geometry import PagedGeometry
from octavo_kernels.attention.hopper.pages import RUN_SLOTS, SLOTS
from octavo_kernels.attention.plan import TILE_FIELDS
from octavo_kernels.fp8 import FP8

CONSUMER_ROWS = 64
ROWS = gl.constexpr(CONSUMER_ROWS)
_MAX_CHANNELS = 256  # Their sums take 128 of a thread's registers.
_SHORT_WINDOW = 256  # Up to here, long steps would mostly hold keys that no query sees.


class Tiling(NamedTuple):
    """In the kernel, all constexpr."""

    consumers: int
    slices: int  # of a head. With two, the consumers share their rows
    channels: int  # of a slice
    keys: int  # in a step
    key_stages: int
    value_stages: int
    fp8_stages: int  # that wait to be widened

    @property
    def rows(self) -> int:
        return CONSUMER_ROWS * self.consumers // self.slices

    @property
    def registers(self) -> int:
        """Of each thread at the launch, when all warpgroups have equal shares."""
        return 512 // (self.consumers + 1) // 8 * 8

    def constants(self) -> Tiling:
        return Tiling(*map(gl.constexpr, self))


def choose_tiling(sizes: PagedGeometry, window: int = 0) -> Tiling:
    """The longest steps that fit in the registers, and as many as fit in shared memory.

    Heads of 64 spend longer on the softmax than on the matmuls, and a third consumer gains 11%.
    """
    channels = min(sizes.head_dim, _MAX_CHANNELS)
    slices = sizes.head_dim // channels
    short_steps = channels == _MAX_CHANNELS or 0 < window <= _SHORT_WINDOW
    keys = RUN_SLOTS if short_steps else 2 * RUN_SLOTS
    if sizes.stored_dtype == FP8:
        stages = 2, 2, 1 if channels == _MAX_CHANNELS else 2
    else:
        stages = {64: (4, 4, 0), 128: (3, 3, 0), 256: (3, 2, 0), 512: (2, 2, 0)}[sizes.head_dim]
    return Tiling(3 if channels == 64 else 2, slices, channels, keys, *stages)


@gluon.jit
def find_item(round_index: gl.tensor, work: gl.tuple, SHAPE: gl.constexpr) -> gl.tuple:
    """This program's KV head and tile in a round, and whether there is still such a tile.

    Tiles are sorted by cost, so dealing them back and forth evens out the programs.
    """
    tiles, num_tiles = work
    KV_HEADS: gl.constexpr = SHAPE.heads // SHAPE.group
    place, count = gl.program_id(0), gl.num_programs(0)
    item = round_index * count + gl.where(round_index % 2 == 0, place, count - 1 - place)
    index = item // KV_HEADS
    return (
        item % KV_HEADS,
        tiles + gl.minimum(index, num_tiles - 1) * TILE_FIELDS,
        index < num_tiles,
    )


@gluon.jit
def step_starts(first_key: gl.tensor, end_key: gl.tensor, KEYS: gl.constexpr) -> gl.tuple:
    """Where an item's highest and lowest steps start. One without keys still has a step."""
    lowest = first_key // SLOTS * SLOTS
    return lowest + gl.maximum(end_key - lowest - 1, 0) // KEYS * KEYS, lowest

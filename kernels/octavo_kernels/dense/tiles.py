"""Chooses how a projection of few rows is cut into programs."""

from functools import cache
from typing import NamedTuple

from octavo_kernels.launching import Gpu, power_of_two

# Calling `linear` with each of these row counts, and a larger one, compiles all that it can need.
FUSED_ROW_COUNTS = (1, 16, 32, 64)


class Tile(NamedTuple):
    rows: int  # tokens; 1 selects the kernel that holds whole weight rows in registers
    columns: int  # weight rows
    depth: int  # input channels in one pass
    num_warps: int = 4
    num_stages: int = 1
    prefetch: int = 0  # input channels of each weight row pulled into L2 before the wait


@cache
def choose(
    num_tokens: int, out_width: int, in_width: int, item_bytes: int, gpu: Gpu
) -> Tile | None:
    """The tile for a projection, or None where cuBLAS is the better choice."""
    depth = power_of_two(in_width)
    if num_tokens == 1 and depth * item_bytes <= 32 << 10:
        columns = min(max(16384 // depth, 2), 8)
        return Tile(1, columns, depth, 4 if depth * columns <= 16384 else 8)
    if not 0 < num_tokens <= 64 or item_bytes != 2:
        return None
    rows = max(power_of_two(num_tokens), 16)
    return Tile(rows, 32, min(128, max(depth, 16)), 4, 4, 1024)

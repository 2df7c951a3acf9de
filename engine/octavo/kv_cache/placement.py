"""Fits the pages of layers with different lifetimes into blocks of one size.

The pool is a few columns, each an array with one cell for each block. A table's layers lie side
by side across the columns. Every table spans the same columns, so any block can serve any table.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Need(NamedTuple):
    page_bytes: int
    window: int


class Place(NamedTuple):
    table: int
    column: int
    offset: int  # in bytes, within a cell


class Placement(NamedTuple):
    cell_bytes: list[int]  # for each column
    windows: tuple[int, ...]  # for each table, ascending
    places: list[Place]  # for each need


def place_pages(needs: Sequence[Need]) -> Placement:
    sizes = [-(-need.page_bytes // 16) * 16 for need in needs]  # kernels load 16 bytes at a time
    if len(windows := {need.window for need in needs}) <= 1:
        places = [Place(0, column, 0) for column in range(len(needs))]
        return Placement(sizes or [16], tuple(windows) or (0,), places)

    width = max(sizes)
    filled: dict[int, list[int]] = defaultdict(list)  # by window: the bytes used in each cell
    spots = {}
    for index in sorted(range(len(needs)), key=lambda index: -sizes[index]):
        cells = filled[needs[index].window]
        cell = next((i for i, used in enumerate(cells) if used + sizes[index] <= width), len(cells))
        if cell == len(cells):
            cells.append(0)
        spots[index] = cell, cells[cell]
        cells[cell] += sizes[index]

    num_columns = min(map(len, filled.values()))
    tables = [window for window in sorted(filled) for _ in filled[window][::num_columns]]
    places = [
        Place(tables.index(need.window) + cell // num_columns, cell % num_columns, offset)
        for index, need in enumerate(needs)
        for cell, offset in [spots[index]]
    ]
    return Placement([width] * num_columns, tuple(tables), places)

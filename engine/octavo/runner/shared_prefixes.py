"""Finds decoding sequences that begin with the same blocks, so attention reads those once."""

from typing import NamedTuple

import numpy as np

_MIN_MEMBERS = 3
_MAX_GROUPS, _MAX_SUBGROUPS = 16, 8  # each costs the host time, whenever the batch changes
_MIN_SHARED_TOKENS = 256
_MIN_SAVED_TOKENS = 8192  # about what the extra kernel costs to start


class Group(NamedTuple):
    members: np.ndarray  # indexes into the batch
    num_blocks: int


def find_groups(
    table: np.ndarray, rows: np.ndarray, positions: np.ndarray, block_size: int
) -> list[Group]:
    """Disjoint groups of the sequences in `table[rows]`, which decode at `positions`."""
    if len(rows) < _MIN_MEMBERS:
        return []
    full_blocks = positions // block_size

    def split(members: np.ndarray, column: int, levels: int) -> list[Group]:
        # Blocks are shared by a hash of all before them, so one equal block is an equal prefix.
        members = members[full_blocks[members] > column]
        if len(members) < _MIN_MEMBERS:
            return []
        blocks = table[rows[members], column]
        distinct, counts = np.unique(blocks, return_counts=True)
        groups = []
        largest = np.argsort(-counts, kind="stable")[: _MAX_GROUPS if levels else _MAX_SUBGROUPS]
        for block in distinct[largest[counts[largest] >= _MIN_MEMBERS]]:
            sharers = members[blocks == block]
            onward = table[rows[sharers], column : full_blocks[sharers].min()]
            depth = column + 1 + int((onward == onward[0]).all(0).nonzero()[0][-1])
            # A short system prompt may hide longer documents that fewer have in common.
            deeper = split(sharers, depth, levels - 1) if levels else []
            groups += max([Group(sharers, depth)], deeper, key=_saved_blocks)
        return groups

    groups = split(np.arange(len(rows)), max(_MIN_SHARED_TOKENS // block_size - 1, 0), levels=1)
    return groups if _saved_blocks(groups) * block_size >= _MIN_SAVED_TOKENS else []


def _saved_blocks(groups: list[Group]) -> int:
    return sum((len(group.members) - 1) * group.num_blocks for group in groups)

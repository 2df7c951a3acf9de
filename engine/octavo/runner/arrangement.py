"""Puts a step's pieces in batch order."""

from typing import NamedTuple

import numpy as np

from octavo.runner.shared_prefixes import find_groups
from octavo.scheduling.request import Piece, Step
from octavo_kernels import Chunk, SharedPrefix


class Arrangement(NamedTuple):
    """Single tokens come first, those of one prefix side by side."""

    decodes: list[Piece]
    prefills: list[Piece]
    prefixes: list[SharedPrefix]
    chunks: list[Chunk]
    num_tokens: int


class _Grouping(NamedTuple):
    rows: list[int]  # of the decodes, as scheduled
    order: list[int]
    prefixes: list[SharedPrefix]


class Arranger:
    def __init__(self, table: np.ndarray | None, block_size: int) -> None:
        """Shared prefixes are looked for in `table`, if there is one."""
        self._table, self._block_size = table, block_size
        self._grouping = _Grouping([], [], [])

    def arrange(self, step: Step) -> Arrangement:
        pieces = step.pieces
        decodes = [piece for piece in pieces if piece.num_tokens == 1]
        prefills = [] if len(decodes) == len(pieces) else [p for p in pieces if p.num_tokens > 1]
        if self._table is not None:
            rows = [piece.row for piece in decodes]
            if step.admissions or rows != self._grouping.rows:  # else the sequences only grew
                self._grouping = self._group(self._table, rows, [piece.start for piece in decodes])
            if self._grouping.prefixes:
                decodes = [decodes[index] for index in self._grouping.order]
        chunks, num_tokens = [], len(decodes)
        for _, row, start, count, *_ in prefills:
            chunks.append(Chunk(num_tokens, count, row, start + count))
            num_tokens += count
        return Arrangement(decodes, prefills, self._grouping.prefixes, chunks, num_tokens)

    def _group(self, table: np.ndarray, rows: list[int], positions: list[int]) -> _Grouping:
        order: list[int] = []
        prefixes = []
        groups = find_groups(table, np.array(rows), np.array(positions), self._block_size)
        for members, num_blocks in groups:
            length = num_blocks * self._block_size
            prefixes.append(SharedPrefix(len(order), len(members), rows[members[0]], length))
            order += members.tolist()
        return _Grouping(rows, order + sorted(set(range(len(rows))).difference(order)), prefixes)

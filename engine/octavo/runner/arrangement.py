"""Puts a step's requests in batch order, and finds the decodes that share a prefix.

Decodes come first, and then the chunks of prompts. Decodes that begin with the same blocks stand
side by side, so that attention reads those blocks once for all of them.
"""

from typing import NamedTuple

import numpy as np

from octavo.scheduling.output import ScheduledRequest, SchedulerOutput
from octavo_kernels import Chunk, SharedPrefix

_MIN_MEMBERS = 3
_MAX_GROUPS, _MAX_SUBGROUPS = 16, 8  # each costs the host time, whenever the batch changes
_MIN_SHARED_TOKENS = 256
_MIN_SAVED_TOKENS = 8192  # about what the extra kernel costs to start


class Arrangement(NamedTuple):
    decodes: list[ScheduledRequest]  # each of `decode_width` tokens
    prefills: list[ScheduledRequest]
    decode_width: int
    prefixes: list[SharedPrefix]
    chunks: list[Chunk]  # of the prefills
    num_tokens: int


class PrefixGroup(NamedTuple):
    members: np.ndarray  # indexes into the decodes
    num_blocks: int


class Arranger:
    def __init__(self, block_table: np.ndarray | None, block_size: int) -> None:
        """Shared prefixes are looked for in `block_table`, if there is one."""
        self._table, self._block_size = block_table, block_size
        # While the same requests decode, their groups stay the same.
        self._grouped: list[int] = []
        self._groups: list[PrefixGroup] = []
        self._order: list[int] = []

    def arrange(self, scheduled: SchedulerOutput) -> Arrangement:
        requests, width = scheduled.requests, 1 + scheduled.num_drafts
        # Without drafts, decode attention also takes a prompt's chunk of a single token.
        is_decode = [each.tokens is None or each.num_tokens == width == 1 for each in requests]
        decodes, prefills = requests, []
        if not all(is_decode):
            decodes = [each for each, flag in zip(requests, is_decode, strict=True) if flag]
            prefills = [each for each, flag in zip(requests, is_decode, strict=True) if not flag]
        if self._table is not None:
            self._regroup(self._table, decodes, has_new=bool(scheduled.new_requests))
        prefixes, first = [], 0
        if self._groups:
            decodes = [decodes[index] for index in self._order]
        for members, num_blocks in self._groups:
            req_index, length = decodes[first].req_index, num_blocks * self._block_size
            prefixes.append(SharedPrefix(first * width, len(members) * width, req_index, length))
            first += len(members)
        chunks, num_tokens = [], len(decodes) * width
        for _, req_index, start, count, *_ in prefills:
            chunks.append(Chunk(num_tokens, count, req_index, start + count))
            num_tokens += count
        return Arrangement(decodes, prefills, width, prefixes, chunks, num_tokens)

    def _regroup(self, table: np.ndarray, decodes: list[ScheduledRequest], has_new: bool) -> None:
        req_indexes = [each.req_index for each in decodes]
        if has_new or req_indexes != self._grouped:
            positions = np.array([each.start for each in decodes])
            self._grouped = req_indexes
            self._groups = find_groups(table, np.array(req_indexes), positions, self._block_size)
            self._order = [index for group in self._groups for index in group.members.tolist()]
            self._order += sorted(set(range(len(decodes))).difference(self._order))


def find_groups(
    table: np.ndarray, req_indexes: np.ndarray, positions: np.ndarray, block_size: int
) -> list[PrefixGroup]:
    """Disjoint groups of the requests `table[req_indexes]`, which decode at `positions`."""
    if len(req_indexes) < _MIN_MEMBERS:
        return []
    full_blocks = positions // block_size

    def split(members: np.ndarray, column: int, levels: int) -> list[PrefixGroup]:
        # Blocks are shared by a hash of all before them, so one equal block is an equal prefix.
        members = members[full_blocks[members] > column]
        if len(members) < _MIN_MEMBERS:
            return []
        blocks = table[req_indexes[members], column]
        distinct, counts = np.unique(blocks, return_counts=True)
        groups = []
        largest = np.argsort(-counts, kind="stable")[: _MAX_GROUPS if levels else _MAX_SUBGROUPS]
        for block in distinct[largest[counts[largest] >= _MIN_MEMBERS]]:
            sharers = members[blocks == block]
            onward = table[req_indexes[sharers], column : full_blocks[sharers].min()]
            depth = column + 1 + int((onward == onward[0]).all(0).nonzero()[0][-1])
            # A short system prompt may hide longer documents that fewer have in common.
            deeper = split(sharers, depth, levels - 1) if levels else []
            groups += max([PrefixGroup(sharers, depth)], deeper, key=_saved_blocks)
        return groups

    first_column = max(_MIN_SHARED_TOKENS // block_size - 1, 0)
    groups = split(np.arange(len(req_indexes)), first_column, levels=1)
    return groups if _saved_blocks(groups) * block_size >= _MIN_SAVED_TOKENS else []


def _saved_blocks(groups: list[PrefixGroup]) -> int:
    return sum((len(group.members) - 1) * group.num_blocks for group in groups)

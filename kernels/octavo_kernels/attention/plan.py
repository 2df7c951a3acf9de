"""Cuts prefill chunks and shared prefixes into tiles of work, on the host.

A plan is one int32 array, so that it reaches the GPU in one copy and a CUDA graph can read it:

    counts  [4]          number of tiles; one past the last token with parts; unused
    merges  [tokens, 4]  first part; number of parts; keys that a shared prefix covers; unused
    tiles   [any, 8]     a `Tile` each, costliest first
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from octavo_kernels.language import tl
from octavo_kernels.launching import ceil_div

_NUM_COUNTS, _MERGE_FIELDS, _TILE_FIELDS = 4, 4, 8
MERGE_FIELDS, TILE_FIELDS = tl.constexpr(_MERGE_FIELDS), tl.constexpr(_TILE_FIELDS)

_SPLIT_ALIGNMENT = 128  # a multiple of every kernel's key tile
_MIN_SPLIT_KEYS = 512
_KEYS_PER_DECODE = 16  # a tile takes this many keys in the least time that one decode query adds


class Chunk(NamedTuple):
    """Consecutive queries that are the last of a sequence of `length` tokens."""

    first_token: int
    num_tokens: int
    row: int  # of the page table
    length: int


class SharedPrefix(NamedTuple):
    """Consecutive decode queries whose first `length` keys are the same pages, read once.

    The queries are all those of their sequences, and lie past the prefix. The attention has no
    window and no ALiBi.
    """

    first_token: int
    num_tokens: int
    row: int  # of any one of them
    length: int


class Tile(NamedTuple):
    first_token: int
    num_tokens: int
    row: int
    position: int  # of the first token
    first_key: int
    end_key: int
    part: int  # of the first token; -1 writes the output itself
    part_stride: int  # from one token's part to the next token's


class PlanViews(NamedTuple):
    counts: Tensor
    merges: Tensor
    tiles: Tensor

    @classmethod
    def of(cls, plan: Tensor, num_tokens: int) -> "PlanViews":
        tiles_start = _NUM_COUNTS + num_tokens * _MERGE_FIELDS
        if len(plan) < tiles_start or (len(plan) - tiles_start) % _TILE_FIELDS:
            raise ValueError(f"batch.plan was not made for {num_tokens} tokens")
        tiles = plan[tiles_start:].view(-1, _TILE_FIELDS)
        return cls(plan[:_NUM_COUNTS], plan[_NUM_COUNTS:tiles_start], tiles)


@dataclass(frozen=True)
class Planner:
    tile_tokens: int
    num_workers: int  # tiles that the device runs at once for each KV head
    max_batch: int
    first_part: int  # the parts before it are the decode kernel's
    max_queries: int = 1

    @classmethod
    def whole_tiles(cls, tile_tokens: int, max_batch: int) -> "Planner":
        """One that never splits a query's keys."""
        return cls(tile_tokens, 1, max_batch, 0)

    @property
    def end_part(self) -> int:
        num_decoded = self.max_batch * self.max_queries
        return self.first_part + num_decoded + self.num_workers * self.tile_tokens

    def max_size(self, num_tokens: int) -> int:
        whole_tiles = num_tokens // self.tile_tokens + min(num_tokens, self.max_batch)
        num_tiles = whole_tiles + self.num_workers
        return _NUM_COUNTS + num_tokens * _MERGE_FIELDS + num_tiles * _TILE_FIELDS

    def plan(self, spans: Sequence[Chunk | SharedPrefix], num_tokens: int) -> np.ndarray:
        merges = np.zeros((num_tokens, _MERGE_FIELDS), np.int32)
        tiles: list[Tile] = []
        next_part, end_merged = self.first_part, 0
        for span, num_splits in zip(spans, self._count_splits(spans), strict=True):
            shared = isinstance(span, SharedPrefix)
            if num_splits == 1 and not shared:
                tiles += self._cut(span, 1, None)
                continue
            tiles += self._cut(span, num_splits, next_part)
            end_token, end_part = (
                span.first_token + span.num_tokens,
                next_part + span.num_tokens * num_splits,
            )
            merged = merges[span.first_token : end_token]
            merged[:, 0] = np.arange(next_part, end_part, num_splits)
            merged[:, 1:3] = num_splits, span.length if shared else 0
            next_part, end_merged = end_part, max(end_merged, end_token)
        tiles.sort(key=lambda tile: tile.first_key - tile.end_key)
        counts = np.array([len(tiles), end_merged, 0, 0], np.int32)
        flat_tiles = np.array([field for tile in tiles for field in tile], np.int32)
        return np.concatenate([counts, merges.ravel(), flat_tiles])

    def _count_splits(self, spans: Sequence[Chunk | SharedPrefix]) -> list[int]:
        """Split the keys of few queries over a long context, so that no worker stands idle."""
        tile_counts = [ceil_div(span.num_tokens, self.tile_tokens) for span in spans]
        work = sum(count * span.length for count, span in zip(tile_counts, spans, strict=True))
        # The decode kernel reads the keys after a shared prefix at the same time. If it has many
        # queries, tiles may be up to twice as long, which leaves it half of the device.
        sharers = sum(span.num_tokens for span in spans if isinstance(span, SharedPrefix))
        beside = min(2 * work / self.num_workers, sharers * _KEYS_PER_DECODE)
        fair_share = max(work / self.num_workers, beside, _MIN_SPLIT_KEYS)
        # Split tiles number at most the workers, since each span's share is rounded down.
        return [max(int(span.length / fair_share), 1) for span in spans]

    def _cut(self, span: Chunk | SharedPrefix, num_splits: int, part: int | None) -> list[Tile]:
        # Queries of a shared prefix stand past its end, where the causal mask hides nothing.
        position = span.length - (0 if isinstance(span, SharedPrefix) else span.num_tokens)
        split_keys = ceil_div(span.length, num_splits * _SPLIT_ALIGNMENT) * _SPLIT_ALIGNMENT
        tiles = []
        for offset in range(0, span.num_tokens, self.tile_tokens):
            count = min(self.tile_tokens, span.num_tokens - offset)
            end_key = min(position + offset + count, span.length)
            tiles += [
                Tile(
                    span.first_token + offset,
                    count,
                    span.row,
                    position + offset,
                    split * split_keys,
                    min((split + 1) * split_keys, end_key),
                    -1 if part is None else part + offset * num_splits + split,
                    num_splits,
                )
                for split in range(num_splits)
            ]
        return tiles

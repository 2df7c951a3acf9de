"""Turns a step into the tensors that a model reads, with one copy to the device."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.layers.batch import Batch
from octavo.layers.kv_cache import KVCache
from octavo.running.shared_prefixes import find_groups
from octavo.running.transfer import upload, upload_into
from octavo.scheduling.request import Piece, Step, TableWrite
from octavo_kernels import Chunk, PagedBatch, SharedPrefix


class BatchShape(NamedTuple):
    """What a CUDA graph is captured for."""

    num_tokens: int  # with padding
    planned: bool  # whether there may be prefill chunks or shared prefixes


class Arrangement(NamedTuple):
    """A step's pieces in batch order: single tokens first, those of one prefix side by side."""

    decodes: list[Piece]
    prefills: list[Piece]
    spans: list[Chunk | SharedPrefix]
    num_tokens: int


class _Grouping(NamedTuple):
    rows: list[int]  # of the decodes, as scheduled
    order: list[int]
    spans: list[SharedPrefix]


class Inputs:
    """Owns the block table, the tokens drawn last, and the buffer that every step is written to."""

    def __init__(self, cache: KVCache, max_num_tokens: int) -> None:
        self._attention, sizes = cache.attention, cache.attention.geometry
        self._block_size, self._max_rows = sizes.page_size, sizes.max_batch
        self._shares_prefixes = not cache.has_windows and self._attention.device.type == "cuda"
        self._grouping = _Grouping([], [], [])
        self._host_table = np.zeros((sizes.max_batch, sizes.max_pages), np.int32)
        self._table = torch.from_numpy(self._host_table).to(self._attention.device)
        # Drawn tokens and the step's own lie in one buffer, so one gather collects the inputs.
        self._step_start = _aligned(2 * sizes.max_batch)
        size = self._step_start + 6 * _aligned(max_num_tokens)
        self._buffer = self._table.new_zeros(size + self._attention.max_plan_size(max_num_tokens))

    @property
    def drawn(self) -> Tensor:
        """The sampler's results for each row."""
        return self._buffer[: 2 * self._max_rows].view(-1, 2)

    def write_tables(self, writes: list[TableWrite]) -> None:
        width = self._host_table.shape[1]
        places: list[int] = []
        blocks: list[int] = []
        for row, first_index, new_blocks in writes:
            start = row * width + first_index
            places += range(start, start + len(new_blocks))
            blocks += new_blocks
        changes = np.array([places, blocks], np.int32)
        self._host_table.ravel()[changes[0]] = changes[1]
        on_device = upload(changes, self._table.device)
        self._table.view(-1).index_put_((on_device[0],), on_device[1])

    def arrange(self, step: Step) -> Arrangement:
        pieces = step.pieces
        decodes = [piece for piece in pieces if piece.num_tokens == 1]
        prefills = [] if len(decodes) == len(pieces) else [p for p in pieces if p.num_tokens > 1]
        spans: list[Chunk | SharedPrefix] = []
        if self._shares_prefixes:
            rows = [piece.row for piece in decodes]
            if step.admissions or rows != self._grouping.rows:  # else the sequences only grew
                self._grouping = self._group(rows, [piece.start for piece in decodes])
            if self._grouping.spans:
                decodes = [decodes[index] for index in self._grouping.order]
                spans += self._grouping.spans
        num_tokens = len(decodes)
        for piece in prefills:
            spans.append(
                Chunk(num_tokens, piece.num_tokens, piece.row, piece.start + piece.num_tokens)
            )
            num_tokens += piece.num_tokens
        return Arrangement(decodes, prefills, spans, num_tokens)

    def write_step(self, arrangement: Arrangement, shape: BatchShape) -> None:
        decodes, prefills, spans, num_tokens = arrangement
        fields = np.zeros((6, _aligned(shape.num_tokens)), np.int32)
        tokens, sources, positions, slots, lengths, rows = fields
        count = len(decodes)
        rows[:count] = [piece.row for piece in decodes]
        positions[:count] = [piece.start for piece in decodes]
        tokens[:count] = [piece.tokens[0] if piece.tokens else -1 for piece in decodes]
        lengths[:count] = positions[:count] + 1
        for piece in prefills:
            place = slice(count, count := count + piece.num_tokens)
            rows[place], tokens[place] = piece.row, piece.tokens or []
            positions[place] = np.arange(piece.start, piece.start + piece.num_tokens)
        own_place = np.arange(self._step_start, self._step_start + len(tokens))
        sources[:] = np.where(tokens < 0, 2 * rows, own_place)
        block_index, offset = np.divmod(positions, self._block_size)
        slots[:] = self._host_table[rows, block_index] * self._block_size + offset
        slots[num_tokens:] = -1
        packed = fields.ravel()
        if shape.planned:
            packed = np.concatenate([packed, self._attention.plan(spans, shape.num_tokens)])
        upload_into(self._buffer[self._step_start : self._step_start + len(packed)], packed)

    def batch(self, shape: BatchShape) -> Batch:
        """The device's view of the step last written with this shape."""
        num_tokens, stride = shape.num_tokens, _aligned(shape.num_tokens)
        plan_start = self._step_start + 6 * stride
        fields = self._buffer[self._step_start : plan_start].view(6, stride)[:, :num_tokens]
        _, sources, positions, slots, lengths, rows = fields
        plan = self._buffer[plan_start : plan_start + self._attention.max_plan_size(num_tokens)]
        paged = PagedBatch(
            self._table,
            lengths[: self._max_rows],
            rows[: self._max_rows],
            plan if shape.planned else None,
        )
        return Batch(self._buffer.index_select(0, sources), positions, slots, paged)

    def _group(self, rows: list[int], positions: list[int]) -> _Grouping:
        order: list[int] = []
        spans = []
        groups = find_groups(
            self._host_table, np.array(rows), np.array(positions), self._block_size
        )
        for members, num_blocks in groups:
            length = num_blocks * self._block_size
            spans.append(SharedPrefix(len(order), len(members), rows[members[0]], length))
            order += members.tolist()
        return _Grouping(rows, order + sorted(set(range(len(rows))).difference(order)), spans)


def _aligned(count: int) -> int:
    """Triton compiles anew for a pointer that is not on a 16-byte boundary."""
    return -(-count // 4) * 4

"""Turns a step into the tensors that a model reads, with one copy to the device."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from octavo.kv_cache.storage import KVCache, Pages
from octavo.layers.batch import Batch
from octavo.runner.arrangement import Arrangement
from octavo.runner.transfer import upload, upload_into
from octavo.scheduling.request import Step
from octavo_kernels import Chunk, PagedBatch, SharedPrefix

Array = TypeVar("Array", np.ndarray, Tensor)
_TOKEN_FIELDS = 5


class BatchShape(NamedTuple):
    """What a CUDA graph is captured for."""

    num_tokens: int  # with padding
    planned: bool  # whether there may be prefill chunks or shared prefixes


class _Parts(NamedTuple, Generic[Array]):
    """A step's buffer, on either side of the copy."""

    by_token: Array  # tokens, their places in the buffer, positions, lengths, rows; then slots
    by_sequence: Array  # starts, state sources, state targets
    plans: list[Array]  # for each attention op


class Inputs:
    """Owns the block tables, the tokens drawn last, and the buffer that each step is written to."""

    def __init__(self, cache: KVCache, max_num_tokens: int) -> None:
        self._cache, self._max_rows = cache, cache.config.max_num_seqs
        self._ops = [(op, shares) for (_, shares), op in cache.attentions.items()]
        table_shape = len(cache.windows), _aligned(self._max_rows), cache.config.max_blocks
        self.host_tables = np.zeros(table_shape, np.int32)
        self._tables = torch.from_numpy(self.host_tables).to(cache.config.device)
        self._position_shifts = np.zeros(self._max_rows, np.int32)
        # Drawn tokens and the step's own lie in one buffer, so one gather collects the inputs.
        self._step_start = _aligned(2 * self._max_rows)
        step_size = sum(self._sizes(BatchShape(max_num_tokens, True)))
        self._buffer = self._tables.new_zeros(self._step_start + step_size)

    @property
    def drawn(self) -> Tensor:
        """The sampler's results for each row."""
        return self._buffer[: 2 * self._max_rows].view(-1, 2)

    def write_tables(self, step: Step) -> None:
        for admission in step.admissions:
            self._position_shifts[admission.row] = admission.position_shift
        places: list[int] = []
        blocks: list[int] = []
        _, height, width = self.host_tables.shape
        for table, row, first_index, new_blocks in step.table_writes:
            start = (table * height + row) * width + first_index
            places += range(start, start + len(new_blocks))
            blocks += new_blocks
        if places:
            changes = np.array([places, blocks], np.int32)
            self.host_tables.ravel()[changes[0]] = changes[1]
            on_device = upload(changes, self._tables.device)
            self._tables.view(-1).index_put_((on_device[0],), on_device[1])

    def write_step(self, step: Step, arrangement: Arrangement, shape: BatchShape) -> None:
        packed = np.zeros(sum(self._sizes(shape)), np.int32)
        by_token, by_sequence, plans = self._split(packed, shape)
        self._write_tokens(by_token, arrangement)
        if self._cache.states:
            pieces = arrangement.decodes + arrangement.prefills
            starts, ends = by_sequence[0], np.cumsum([piece.num_tokens for piece in pieces])
            starts[1:], starts[1 : len(pieces) + 1] = arrangement.num_tokens, ends
            by_sequence[1:, : len(pieces)].T[:] = [step.state_moves[piece.row] for piece in pieces]
        for room, (op, shares) in zip(plans, self._ops, strict=False):
            spans: list[Chunk | SharedPrefix] = [
                *(arrangement.prefixes if shares else []),
                *arrangement.chunks,
            ]
            plan = op.plan(spans, shape.num_tokens)
            room[: len(plan)] = plan
        upload_into(self._buffer[self._step_start : self._step_start + len(packed)], packed)

    def batch(self, shape: BatchShape) -> Batch:
        """The device's view of the step last written with this shape."""
        by_token, by_sequence, plans = self._split(self._buffer[self._step_start :], shape)
        _, sources, positions, lengths, rows, *slots = by_token[:, : shape.num_tokens]
        num_seqs, tables = min(shape.num_tokens, self._max_rows), self._tables.unbind()
        plan_of = {op: plan for plan, (op, _) in zip(plans, self._ops, strict=False)}
        readers = {(p.attention, p.table) for p in self._cache.paged if isinstance(p, Pages)}
        paged = {
            (op, table): PagedBatch(
                tables[table], lengths[:num_seqs], rows[:num_seqs], plan_of.get(op)
            )
            for op, table in readers
        }
        starts, state_sources, state_targets = by_sequence
        return Batch(
            self._buffer.index_select(0, sources), positions, rows, tuple(slots), tables, paged,
            not shape.planned, starts[: num_seqs + 1],
            state_sources[:num_seqs], state_targets[:num_seqs],
        )  # fmt: skip

    def _write_tokens(self, fields: np.ndarray, arrangement: Arrangement) -> None:
        tokens, sources, positions, lengths, rows = fields[:_TOKEN_FIELDS]
        decodes, count = arrangement.decodes, len(arrangement.decodes)
        rows[:count] = [piece.row for piece in decodes]
        positions[:count] = [piece.start for piece in decodes]
        tokens[:count] = [piece.tokens[0] if piece.tokens else -1 for piece in decodes]
        lengths[:count] = positions[:count] + 1
        for piece in arrangement.prefills:
            place = slice(count, count := count + piece.num_tokens)
            rows[place], tokens[place] = piece.row, piece.tokens or []
            positions[place] = np.arange(piece.start, piece.start + piece.num_tokens)
        own_place = np.arange(self._step_start, self._step_start + len(tokens))
        sources[:] = np.where(tokens < 0, 2 * rows, own_place)
        block_size, slots = self._cache.config.block_size, fields[_TOKEN_FIELDS:]
        block_index, offset = np.divmod(positions, block_size)
        slots[:] = self.host_tables[:, rows, block_index] * block_size + offset
        slots[:, count:] = rows[count:] = -1
        positions[:count] += self._position_shifts[rows[:count]]

    def _sizes(self, shape: BatchShape) -> list[int]:
        num_tokens = shape.num_tokens
        num_starts = min(num_tokens, self._max_rows) + 1 if self._cache.states else 0
        return [
            (_TOKEN_FIELDS + len(self.host_tables)) * _aligned(num_tokens),
            3 * _aligned(num_starts),
            *(op.max_plan_size(num_tokens) for op, _ in self._ops if shape.planned),
        ]

    def _split(self, buffer: Array, shape: BatchShape) -> _Parts[Array]:
        bounds = pairwise(accumulate(self._sizes(shape), initial=0))
        parts: list[Array] = [buffer[start:end] for start, end in bounds]
        by_token, by_sequence = parts[:2]
        return _Parts(
            by_token.reshape(-1, _aligned(shape.num_tokens)),
            by_sequence.reshape(3, len(by_sequence) // 3),
            parts[2:],
        )


def _aligned(count: int) -> int:
    """Triton compiles anew for a pointer that is not on a 16-byte boundary."""
    return -(-count // 4) * 4

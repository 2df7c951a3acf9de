"""Turns a step into the tensors that a model reads, with one copy to the device.

The host only outlines the step. A kernel then fills in each decode's token, position and slot from
the request's `progress`, which the step before may still be writing when the host is done.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from octavo.kv_cache.storage import KVCache
from octavo.layers.batch import Batch
from octavo.runner.arrangement import Arrangement
from octavo.runner.transfer import upload, upload_into
from octavo.scheduling.output import SchedulerOutput
from octavo_kernels import (
    NUM_INPUT_FIELDS,
    NUM_OUTLINE_FIELDS,
    DeferredWrites,
    Drafts,
    PagedBatch,
    StepTokens,
    prepare_inputs,
    progress,
)

Array = TypeVar("Array", np.ndarray, Tensor)
_SEQUENCE_FIELDS = 6  # the rows of `_Parts.by_sequence`


class BatchShape(NamedTuple):
    """What a CUDA graph is captured for."""

    num_tokens: int  # with padding
    planned: bool  # whether attention has a plan, for prefill chunks or shared prefixes
    num_drafts: int = 0  # of each decode


class RequestTables:
    """What stays on the device for as long as a request runs, at its request index."""

    def __init__(self, cache: KVCache) -> None:
        config = cache.config
        shape = len(cache.windows), aligned(config.max_num_seqs), config.max_blocks
        self.host_blocks = np.zeros(shape, np.int32)
        self.blocks = torch.from_numpy(self.host_blocks).to(config.device)
        self.spare_index = config.max_num_seqs  # takes what a drafter writes for padding
        width = progress.DRAFTS + config.max_drafts
        self.progress = self.blocks.new_zeros(self.spare_index + 1, width)
        self.position_shifts = np.zeros(config.max_num_seqs, np.int32)

    def clear(self) -> None:
        self.host_blocks.fill(0)
        self.blocks.zero_()

    def update(self, scheduled: SchedulerOutput) -> None:
        for new in scheduled.new_requests:
            self.position_shifts[new.req_index] = new.position_shift
        places: list[int] = []
        blocks: list[int] = []
        _, height, width = self.host_blocks.shape
        for table, req_index, first_column, new_blocks in scheduled.table_writes:
            start = (table * height + req_index) * width + first_column
            places += range(start, start + len(new_blocks))
            blocks += new_blocks
        if places:
            changes = np.array([places, blocks], np.int32)
            self.host_blocks.ravel()[changes[0]] = changes[1]
            on_device = upload(changes, self.blocks.device)
            self.blocks.view(-1).index_put_((on_device[0],), on_device[1])


class _Parts(NamedTuple, Generic[Array]):
    """A step's buffer, on either side of the copy."""

    outline: Array  # as `prepare_inputs` takes it
    by_sequence: Array  # query starts, the fields of `StateMove`, numbers of drafts
    plans: list[Array]  # for each attention op


class Inputs:
    """The buffers that each step is written to. They never move, so a graph can read them."""

    def __init__(self, cache: KVCache, tables: RequestTables, max_num_tokens: int) -> None:
        self._cache, self._tables = cache, tables
        self._readers = cache.readers
        self._ops = [(op, shares) for (_, shares), op in cache.attentions.items()]
        self._buffer = tables.blocks.new_zeros(sum(self._sizes(BatchShape(max_num_tokens, True))))
        self._num_fields = NUM_INPUT_FIELDS + len(cache.windows)
        self._fields = tables.blocks.new_zeros(self._num_fields * aligned(max_num_tokens))
        self._tokens: dict[int, StepTokens] = {}  # slicing anew would cost each step microseconds

    def write(
        self,
        scheduled: SchedulerOutput,
        arranged: Arrangement,
        shape: BatchShape,
        own_shifts: Iterable[tuple[int, np.ndarray]] = (),
    ) -> None:
        """`own_shifts` replace their request's position shift, from the given token on."""
        buffer = np.zeros(sum(self._sizes(shape)), np.int32)
        outline, by_sequence, plans = self._split(buffer, shape)
        self._write_outline(outline, arranged)
        for first_token, shifts in own_shifts:
            outline[3, first_token : first_token + len(shifts)] = shifts
        if self._cache.states:
            requests = arranged.decodes + arranged.prefills
            starts, moves = by_sequence[0], by_sequence[1:-1, : len(requests)]
            starts[1:] = arranged.num_tokens
            starts[1 : len(requests) + 1] = np.cumsum([each.num_tokens for each in requests])
            moves.T[:] = [scheduled.state_moves[each.req_index] for each in requests]
            by_sequence[-1, : len(arranged.decodes)] = shape.num_drafts
        for room, (op, shares) in zip(plans, self._ops, strict=False):
            prefixes = arranged.prefixes if shares else []
            plan = op.plan([*prefixes, *arranged.chunks], shape.num_tokens)
            room[: len(plan)] = plan
        upload_into(self._buffer[: len(buffer)], buffer)

    def prepare(self, shape: BatchShape) -> Batch:
        """Completes the step last written with this shape, and returns the model's view of it."""
        outline, tables = self._split(self._buffer, shape).outline, self._tables
        block_size, fields = self._cache.config.block_size, self._fields_of(shape)
        prepare_inputs(
            outline, tables.progress, tables.blocks, block_size, fields, 1 + shape.num_drafts
        )
        return self.batch(shape)

    def batch(self, shape: BatchShape) -> Batch:
        outline, by_sequence, plans = self._split(self._buffer, shape)
        starts, sources, targets, defers, num_records, counts = by_sequence
        config, (num_tokens, planned, num_drafts) = self._cache.config, shape
        fields, block_tables = self._fields_of(shape)[:, :num_tokens], self._tables.blocks.unbind()
        input_ids, _, positions, lengths, rows, accepted, *slot_mappings = fields
        num_decodes = min(num_tokens // (1 + num_drafts), config.max_num_seqs)
        num_seqs = min(num_tokens, config.max_num_seqs) if planned else num_decodes
        decodes = lengths[:num_decodes], rows[:num_decodes]
        plan_of = {op: plan for plan, (op, _) in zip(plans, self._ops, strict=False)}
        drafts = Drafts(counts[:num_seqs], accepted[:num_seqs], num_drafts)
        deferred = DeferredWrites(defers[:num_seqs], num_records[:num_seqs])
        return Batch(
            input_ids=input_ids,
            positions=positions,
            req_indexes=outline[0, :num_tokens],
            slot_mappings=tuple(slot_mappings),
            block_tables=block_tables,
            paged={
                (op, table): PagedBatch(
                    block_tables[table], *decodes, plan_of.get(op), 1 + num_drafts
                )
                for op, table in self._readers
            },
            decode_only=not planned,
            query_starts=starts[: num_seqs + 1],
            state_sources=sources[:num_seqs],
            state_targets=targets[:num_seqs],
            drafts=drafts if config.max_drafts else None,
            deferred=deferred if config.max_deferred else None,
        )

    def tokens(self, shape: BatchShape) -> StepTokens:
        """The sampler's view of the same step."""
        if (size := aligned(shape.num_tokens)) not in self._tokens:
            self._tokens[size] = StepTokens(*self._fields_of(shape)[:2])
        return self._tokens[size]

    def _write_outline(self, outline: np.ndarray, arranged: Arrangement) -> None:
        req_indexes, tokens, positions, shifts, decodes = outline
        width, end = arranged.decode_width, len(arranged.decodes) * arranged.decode_width
        req_indexes[:end].reshape(-1, width).T[:] = [each.req_index for each in arranged.decodes]
        outline[1:3, :end].reshape(2, -1, width)[:] = range(-1, -1 - width, -1)
        decodes[:end] = 1
        for place, each in enumerate(arranged.decodes):
            if each.tokens:
                tokens[place], positions[place] = each.tokens[0], each.start
        for each in arranged.prefills:
            chunk = slice(end, end := end + each.num_tokens)
            req_indexes[chunk], tokens[chunk] = each.req_index, each.tokens or []
            positions[chunk] = np.arange(each.start, each.start + each.num_tokens)
        shifts[:end] = self._tables.position_shifts[req_indexes[:end]]
        req_indexes[end:] = -1

    def _fields_of(self, shape: BatchShape) -> Tensor:
        size = aligned(shape.num_tokens)
        return self._fields[: self._num_fields * size].view(-1, size)

    def _sizes(self, shape: BatchShape) -> list[int]:
        num_tokens, max_num_seqs = shape.num_tokens, self._cache.config.max_num_seqs
        num_starts = min(num_tokens, max_num_seqs) + 1 if self._cache.states else 0
        return [
            NUM_OUTLINE_FIELDS * aligned(num_tokens),
            _SEQUENCE_FIELDS * aligned(num_starts),
            *(op.max_plan_size(num_tokens) for op, _ in self._ops if shape.planned),
        ]

    def _split(self, buffer: Array, shape: BatchShape) -> _Parts[Array]:
        bounds = pairwise(accumulate(self._sizes(shape), initial=0))
        parts: list[Array] = [buffer[start:end] for start, end in bounds]
        outline, by_sequence = parts[:2]
        return _Parts(
            outline.reshape(NUM_OUTLINE_FIELDS, -1),
            by_sequence.reshape(_SEQUENCE_FIELDS, len(by_sequence) // _SEQUENCE_FIELDS),
            parts[2:],
        )


def aligned(count: int) -> int:
    """Triton compiles anew for a pointer that is not on a 16-byte boundary."""
    return -(-count // 4) * 4

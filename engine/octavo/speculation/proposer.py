"""What a way of guessing is given, and must do. All but `admit` can be captured in a graph."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.layers.batch import Batch
from octavo.runner.inputs import aligned
from octavo.runner.model_runner import ModelRunner
from octavo.scheduling.output import NewRequest
from octavo_kernels import NUM_INPUT_FIELDS, NUM_OUTLINE_FIELDS, PagedBatch, prepare_inputs


class Drafting(NamedTuple):
    """The requests that get drafts, as of the step that has just sampled. All int32 [requests]."""

    req_indexes: Tensor
    places: Tensor  # in that step's batch, of the last token that was kept
    last_tokens: Tensor  # which were drawn after those, and are not computed yet
    positions: Tensor  # of the last tokens
    num_slots: Tensor  # positions from here on must not be written; 0 for padding
    settings: Tensor  # [requests, words], for the sampler


class Proposer(ABC):
    max_num_seqs = 256  # bounds the logits' memory; larger batches gain nothing from drafts
    lookahead = 0  # see `CacheLayout`

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner

    def admit(self, new: NewRequest) -> None:  # noqa: B027
        """Comes before the request's first `follow`."""

    @abstractmethod
    def follow(self, batch: Batch, next_ids: Tensor) -> None:
        """Takes in every token that the model has just computed, even if no drafts are wanted."""

    @abstractmethod
    def propose(self, requests: Drafting, num_drafts: int) -> Tensor:
        """int32 [requests, num_drafts]."""

    def draw(self, logits: Tensor, requests: Drafting, positions: Tensor) -> Tensor:
        draws = self.runner.sampler.draw_drafts(logits, requests.settings, positions)
        if self.runner.group:
            self.runner.group.broadcast(draws)  # only rank 0 has the true settings
        return draws[:, 0]


class DraftInputs:
    """Batches of single tokens for a drafter, made on the device alone."""

    def __init__(self, runner: ModelRunner, max_num_tokens: int) -> None:
        self._tables, self._cache = runner.tables, runner.cache
        self._num_fields = NUM_INPUT_FIELDS + len(runner.cache.windows)
        self._fields = runner.tables.blocks.new_zeros(self._num_fields * aligned(max_num_tokens))

    def outlines(self, requests: Drafting, positions: Tensor, shift: int = 0) -> Tensor:
        """`positions` is [batches, requests, tokens]. A token without a slot becomes padding.

        `shift` is added to the positions for RoPE. Row 1 of each outline is for its token ids.
        """
        has_slot = (positions >= 0) & (positions + shift < requests.num_slots[:, None])
        count = positions[0].numel()
        outlines = positions.new_zeros(len(positions), NUM_OUTLINE_FIELDS, aligned(count))
        outlines[:, 0] = -1
        req_indexes = torch.where(has_slot, requests.req_indexes[:, None], -1)
        outlines[:, 0, :count] = req_indexes.flatten(1)
        outlines[:, 2, :count] = (positions * has_slot).flatten(1)
        outlines[:, 3], outlines[:, 4, :count] = shift, has_slot.flatten(1)
        return outlines

    def prepare(self, outline: Tensor, token_ids: Tensor) -> Batch:
        tables, count = self._tables, len(token_ids)
        outline[1, :count] = token_ids
        fields = self._fields[: self._num_fields * outline.size(1)].view(self._num_fields, -1)
        block_size = self._cache.config.block_size
        prepare_inputs(outline, tables.progress, tables.blocks, block_size, fields)
        input_ids, _, positions, lengths, rows, _, *slot_mappings = fields[:, :count]
        block_tables, stateless = tables.blocks.unbind(), rows[:0]
        return Batch(
            input_ids=input_ids,
            positions=positions,
            req_indexes=outline[0, :count],
            slot_mappings=tuple(slot_mappings),
            block_tables=block_tables,
            paged={
                (op, table): PagedBatch(block_tables[table], lengths, rows)
                for op, table in self._cache.readers
            },
            decode_only=True,
            query_starts=stateless,
            state_sources=stateless,
            state_targets=stateless,
        )

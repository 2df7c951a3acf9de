"""Proposes with DFlash, which fills in a block of masks after the last token all at once."""

import torch
from torch import Tensor

from octavo.layers.batch import Batch
from octavo.runner.model_runner import ModelRunner
from octavo.speculation.drafters.dflash import MAX_BLOCKS, DFlash
from octavo.speculation.proposer import Drafting, DraftInputs, Proposer
from octavo.speculation.taps import tap_layers


class BlockProposer(Proposer):
    max_num_seqs = MAX_BLOCKS

    def __init__(self, runner: ModelRunner, drafter: DFlash) -> None:
        super().__init__(runner)
        self.drafter, self.lookahead = drafter, drafter.block_size
        self._inputs = DraftInputs(runner, MAX_BLOCKS * drafter.block_size)
        width = len(drafter.layer_ids) * runner.states.size(1)
        self._states = runner.states.new_zeros(runner.max_num_tokens, width)
        tap_layers(runner.model, drafter.layer_ids, self._states)

    def follow(self, batch: Batch, next_ids: Tensor) -> None:
        self.drafter.follow(batch, self._states[: len(next_ids)])

    def propose(self, requests: Drafting, num_drafts: int) -> Tensor:
        """The block has the size that the drafter was trained with, however few drafts are kept."""
        drafter, last_tokens = self.drafter, requests.last_tokens
        tokens = last_tokens.new_full((len(last_tokens), drafter.block_size), drafter.mask_token)
        tokens[:, 0] = last_tokens
        offsets = torch.arange(drafter.block_size, dtype=torch.int32, device=tokens.device)
        [outline] = self._inputs.outlines(requests, requests.positions[None, :, None] + offsets)
        logits = drafter.fill_blocks(self._inputs.prepare(outline, tokens.flatten()), num_drafts)
        drafts = tokens.new_empty(len(tokens), num_drafts)
        for step, of_step in enumerate(logits):
            drafts[:, step] = self.draw(of_step, requests, requests.positions + step)
        return drafts

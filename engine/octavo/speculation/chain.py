"""Proposes with a drafter that makes one token at a time, each from the one before."""

import torch
from torch import Tensor

from octavo.layers.batch import Batch
from octavo.runner.model_runner import ModelRunner
from octavo.speculation.drafters.base import Drafter
from octavo.speculation.proposer import Drafting, DraftInputs, Proposer
from octavo.speculation.taps import tap_layers


class ChainProposer(Proposer):
    def __init__(self, runner: ModelRunner, drafter: Drafter) -> None:
        super().__init__(runner)
        self.drafter, self._inputs = drafter, DraftInputs(runner, self.max_num_seqs)
        last_slot = drafter.offset + (runner.cache.config.max_drafts - 1) * drafter.stride
        self.lookahead = last_slot + drafter.rope_shift + 1
        self._states = runner.states
        if drafter.layer_ids:
            width = len(drafter.layer_ids) * drafter.tapped_width
            self._states = runner.states.new_zeros(runner.max_num_tokens, width)
            tap_layers(runner.model, drafter.layer_ids, self._states)
        self._hidden = runner.states.new_zeros(runner.max_num_tokens, drafter.width)

    def follow(self, batch: Batch, next_ids: Tensor) -> None:
        if self.drafter.offset:
            batch = batch._replace(input_ids=next_ids)
        count = len(next_ids)
        self._hidden[:count] = self.drafter.follow(batch, self._states[:count])

    def propose(self, requests: Drafting, num_drafts: int) -> Tensor:
        drafter, tokens = self.drafter, requests.last_tokens
        steps = torch.arange(num_drafts, dtype=torch.int32, device=tokens.device)[:, None]
        slots = requests.positions + (steps * drafter.stride + drafter.offset)
        outlines = self._inputs.outlines(requests, slots[..., None], drafter.rope_shift)
        hidden = self._hidden.index_select(0, requests.places)
        drafts = tokens.new_empty(len(tokens), num_drafts)
        for step, outline in enumerate(outlines):
            hidden, logits = drafter.step(self._inputs.prepare(outline, tokens), hidden)
            drafts[:, step] = tokens = self.draw(logits, requests, requests.positions + step)
        return drafts

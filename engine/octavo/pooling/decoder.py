"""Takes the sampler's place in the ordinary engine. A prompt may come in chunks."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from octavo.models.base import CausalModel
from octavo.pooling.pooler import PendingVectors, Pooler, Spans
from octavo.runner.output import ModelRunnerOutput
from octavo.runner.sampler import Hidden
from octavo.runner.transfer import upload
from octavo.scheduling.output import ScheduledRequest

_LOGITS_AT_ONCE = 256  # as in the sampler, which bounds their memory

_Wait = Callable[[], ModelRunnerOutput]


class StatePooler:
    """Pools the hidden states, after the final norm."""

    def __init__(self, model: CausalModel, pooler: Pooler, max_num_seqs: int) -> None:
        self._model, self._pooler = model, pooler
        # By mode and request index, what a prompt's chunks have come to so far.
        shape = len(pooler.modes), max_num_seqs, model.embedding.size(1)
        self._totals = model.embedding.new_zeros(shape, dtype=torch.float32)

    def __call__(self, hidden: Hidden) -> _Wait:
        chunks, spans = _chunks_of(hidden)
        states = self._model.normalized(hidden.states[: hidden.arranged.num_tokens])
        totals = self._pooler.reduce(states, spans)
        if spans.starts.any() or not spans.is_last.all():
            totals = self._with_earlier(totals, chunks, spans)
        return partial(_read, chunks, PendingVectors(self._pooler.finish(totals, spans)))

    def _with_earlier(
        self, totals: list[Tensor], chunks: list[ScheduledRequest], spans: Spans
    ) -> list[Tensor]:
        """A preempted prompt starts again from position 0, where nothing earlier counts."""
        device, combined = self._totals.device, []
        req_indexes = upload(np.array([each.req_index for each in chunks]), device)
        for mode, own, kept in zip(self._pooler.modes, totals, self._totals, strict=True):
            earlier = kept.index_select(0, req_indexes)
            both = torch.maximum(earlier, own) if mode == "max" else earlier + own
            goes_on = upload(spans.pooled_range(mode)[0] < spans.starts, device)
            combined.append(both.where(goes_on[:, None], own))
            kept.index_copy_(0, req_indexes, combined[-1])
        return combined


class LogitPooler:
    """Gives the logits of some tokens after the prompt, or the difference of two."""

    def __init__(self, model: CausalModel, tokens: list[int], is_difference: bool) -> None:
        self._model, self._is_difference = model, is_difference
        self._tokens = torch.tensor(tokens, device=model.embedding.device)

    def __call__(self, hidden: Hidden) -> _Wait:
        chunks, spans = _chunks_of(hidden)
        last_rows = upload(spans.ends - 1 + spans.row_shifts, self._tokens.device)
        parts = hidden.states.index_select(0, last_rows).split(_LOGITS_AT_ONCE)
        logits = torch.cat([self._model.logits(x).index_select(1, self._tokens) for x in parts])
        return partial(
            _read, chunks, PendingVectors(logits.diff() if self._is_difference else logits)
        )


def _chunks_of(hidden: Hidden) -> tuple[list[ScheduledRequest], Spans]:
    chunks = hidden.arranged.decodes + hidden.arranged.prefills
    starts, counts, first_pooled, is_last = np.array(
        [(c.start, c.num_tokens, c.spec.pooling.first_pooled, c.samples) for c in chunks]
    ).T
    return chunks, Spans(starts, starts + counts, first_pooled, is_last)


def _read(chunks: list[ScheduledRequest], pending: PendingVectors) -> ModelRunnerOutput:
    ended = [(c.spec.id, row) for c, row in zip(chunks, pending.wait(), strict=True) if c.samples]
    sampled = [(request_id, [0] if row else [], 0) for request_id, row in ended]
    pooled = [(request_id, row) for request_id, row in ended if row]
    return ModelRunnerOutput(sampled, {}, [], pooled=pooled)

"""A whole smaller model with the target's tokenizer. It reads none of the target's states."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.errors import StartupError
from octavo.kv_cache.storage import CacheRegistry
from octavo.layers.batch import Batch
from octavo.loading.weights import Weights
from octavo.models.base import CausalModel, Family
from octavo.speculation.drafters.base import Drafter

_MOST_PADDING = 1024  # sizes of one family may pad their vocabularies differently


class DraftModel(Drafter):
    offset: ClassVar = 0
    width = 0

    def __init__(
        self, family: Family, weights: Weights, cache: CacheRegistry, target: CausalModel
    ) -> None:
        self._num_missing = target.vocab_size - family.vocab_size
        if abs(self._num_missing) > _MOST_PADDING:
            raise StartupError(
                f"The draft model has {family.vocab_size:,} tokens and the model "
                f"{target.vocab_size:,}: choose one with the same tokenizer."
            )
        if (limit := family.context_limit(None)) < cache.config.max_length:
            raise StartupError(
                f"The draft model takes at most {limit:,} tokens: pass --max-model-len {limit}."
            )
        if family.build_on_meta(weights.dtype)[1].states:
            raise StartupError(
                f"A {family.model_type} model keeps recurrent state, which a draft model cannot "
                "take back: use the method mtp, or another draft model."
            )
        self.model = family.build(weights, cache)
        self.model.head = self.model.head.for_drafts(weights)

    def follow(self, batch: Batch, states: Tensor) -> Tensor:
        return self._forward(batch)[:, :0]

    def step(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model.logits(self._forward(batch))
        if self._num_missing:
            logits = F.pad(logits, (0, self._num_missing), value=-torch.inf)
        return hidden, logits

    def _forward(self, batch: Batch) -> Tensor:
        embedding = self.model.embedding
        if self._num_missing > 0:
            batch = batch._replace(input_ids=batch.input_ids.clamp(max=len(embedding) - 1))
        self.model.forward(
            batch, out := embedding.new_empty(len(batch.input_ids), embedding.size(1))
        )
        return out

"""Proposes what followed a request's last few tokens earlier in its own text.

The tokens are kept on the device, since the host has not seen the latest step's.
"""

import numpy as np
from torch import Tensor

from octavo.layers.batch import Batch
from octavo.runner.model_runner import ModelRunner
from octavo.runner.transfer import upload_into
from octavo.scheduling.output import NewRequest
from octavo.speculation.proposer import Drafting, Proposer
from octavo_kernels import look_up_ngrams


class NgramProposer(Proposer):
    def __init__(self, runner: ModelRunner, sizes: range) -> None:
        super().__init__(runner)
        self._sizes, progress = sizes, runner.tables.progress
        self._history = progress.new_zeros(len(progress), runner.cache.config.max_length + 1)

    def admit(self, new: NewRequest) -> None:
        """Tokens that the prefix cache holds will pass through no step."""
        tokens = np.concatenate([new.spec.prompt, new.outputs]).astype(np.int32)
        upload_into(self._history[new.req_index, : len(tokens)], tokens)

    def follow(self, batch: Batch, next_ids: Tensor) -> None:
        # Padding has the index -1, which is the spare row.
        self._history[:, 1:].index_put_((batch.req_indexes, batch.positions), next_ids)

    def propose(self, requests: Drafting, num_drafts: int) -> Tensor:
        lengths = requests.positions + 1
        return look_up_ngrams(self._history, requests.req_indexes, lengths, self._sizes, num_drafts)

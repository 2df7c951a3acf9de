"""A proposer that knows the answers, and is wrong at random. Random models guess nothing right."""

import random
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from octavo.runner.transfer import upload_into
from octavo.speculation.ngram import NgramProposer


def pinned(num_drafts=3, **config):
    """Engine options under which every step has drafts."""
    config["num_speculative_tokens_per_batch_size"] = [[1, 1000, num_drafts]]
    return {"speculative_config": config}


def num_accepted(engine):
    return engine.stats().drafts.num_accepted


@contextmanager
def guessing(specs, answers, error_rate=0.25):
    """Yields the options for engines that are started within the block."""
    texts = {spec.id: [*spec.prompt, *answers[spec.id].tokens] for spec in specs}

    class Guesser(NgramProposer):
        def admit(self, new):
            luck, text = random.Random(new.spec.id), texts.get(new.spec.id, [0])
            text = [token // 2 if luck.random() < error_rate else token for token in text]
            upload_into(self._history[new.req_index, : len(text)], np.array(text, np.int32))

        def follow(self, batch, next_ids):
            next_ids.add_(0)  # a graph must not be empty

        def propose(self, requests, num_drafts):
            ahead = torch.arange(1, 1 + num_drafts, device=self._history.device)
            places = (requests.positions[:, None] + ahead).clamp(max=self._history.size(1) - 1)
            return self._history[requests.req_indexes[:, None], places]

    with patch("octavo.startup.speculation.NgramProposer", Guesser):
        yield pinned(method="ngram")

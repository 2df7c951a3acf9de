"""Accepts drafts at given rates, whatever they are. Random weights can then time speculation."""

import numpy as np
from torch import Tensor

from octavo.runner.sampler import Hidden
from octavo.runner.transfer import upload


class SyntheticAcceptance:
    def __init__(self, rates: list[float], vocab_size: int) -> None:
        """For each draft, `rates` has the chance that it and all before it are accepted."""
        self._rates, self._vocab_size = np.array(rates), vocab_size
        self._random = np.random.default_rng(0)

    def __call__(self, draws: Tensor, hidden: Hidden) -> None:
        """Makes the draw before each draft that draft, or else the token after it."""
        count, width = len(hidden.arranged.decodes), hidden.arranged.decode_width
        misses = self._random.random((count, 1)) >= self._rates[: width - 1]
        drafts = hidden.tokens.input_ids[: count * width].view(count, width)[:, 1:]
        chosen = (drafts + upload(misses, draws.device)).remainder_(self._vocab_size)
        draws[: count * width, 0].view(count, width)[:, :-1] = chosen

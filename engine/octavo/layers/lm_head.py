"""The projection to the vocabulary. Each rank computes some logits, and all-gathers the rest."""

from __future__ import annotations

from copy import copy
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.distributed.shard import Shard, Split
from octavo.layers.linear import Linear
from octavo.loading.weights import Weights
from octavo_kernels import Format, Norm, Quantized

_INT8_ROWS = Format("int8")
_ROUNDED_ROWS = 4096  # at once, which bounds the memory that it takes


def split_vocabulary(shard: Shard, size: int) -> Split:
    return shard.in_runs(size, 1, "tokens")


def in_int8(matrix: Tensor) -> Quantized:
    """With a scale for each row. FP8 would change six times as many of a trained head's guesses."""
    scales = (matrix.abs().amax(1, keepdim=True).float() / 127).clamp_(min=1e-30)
    return Quantized((matrix / scales).round_().add_(128).byte(), scales, _INT8_ROWS)


class LMHead:
    def __init__(self, projection: Linear, shard: Shard, vocab_size: int) -> None:
        self.projection, self._group = projection, shard.group
        shards = (replace(shard, rank=rank) for rank in range(shard.num_ranks))
        self._widths = [split_vocabulary(each, vocab_size).held for each in shards]

    def for_drafts(self, weights: Weights) -> LMHead:
        """On a GPU, a copy in 8 bits. A head is much of what a drafter reads, and only guesses."""
        exact = self.projection.weight
        if not (isinstance(exact, Tensor) and exact.is_cuda and exact.itemsize == 2):
            return self
        codes = Quantized.empty(_INT8_ROWS, exact.shape, exact.device)

        def fill() -> None:
            for start in range(0, len(exact), _ROUNDED_ROWS):
                rows = slice(start, start + _ROUNDED_ROWS)
                codes[rows].copy_(in_int8(exact[rows]))

        weights.derived.append((codes, fill))
        rounded = copy(self)
        rounded.projection = Linear(codes)
        return rounded

    def __call__(self, hidden: Tensor, norm: Norm | None) -> Tensor:
        logits = self.projection(hidden, norm=norm, out_dtype=torch.float32)
        if self._group is None:
            return logits
        if short := max(self._widths) - logits.size(1):
            logits = F.pad(logits, (0, short))
        parts = zip(self._group.all_gather(logits), self._widths, strict=True)
        return torch.cat([part[:, :width] for part, width in parts], 1)

"""A packed batch of sequences that each carry a state, and how kernels find their way in it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_starts, check_tensor
from octavo_kernels.language import tl, triton

# These vary from step to step, in value or in alignment.
BATCH_ARGUMENTS = ["starts", "sources", "targets", "num_sequences", "num_tokens"]
ANY_LENGTH = 2**31 - 1


class StateBatch(NamedTuple):
    """Sequence i has the tokens from `starts[i]` to `starts[i + 1]`. The tensors are int32.

    It starts from the state in slot `sources[i]`, or afresh if that is -1, and leaves its state
    in slot `targets[i]`. That may be its source, but no other sequence's source or target. An empty
    sequence touches nothing. Tokens after the last sequence are padding, with undefined results.
    """

    starts: Tensor  # [sequences + 1], from 0
    sources: Tensor
    targets: Tensor
    decode_only: bool = False  # promises that no sequence has more than one token

    def check(self, device: torch.device) -> None:
        check_tensor("batch.sources", self.sources, (None,), torch.int32, device)
        check_tensor("batch.targets", self.targets, self.sources.shape, torch.int32, device)
        check_tensor("batch.starts", self.starts, (len(self.sources) + 1,), torch.int32, device)

    def sequences(self, num_tokens: int) -> Iterator[tuple[slice, int, int]]:
        """The tokens, source and target of each that is not empty. For the twins."""
        starts, sources, targets = (
            self.starts.tolist(),
            self.sources.tolist(),
            self.targets.tolist(),
        )
        check_starts("batch.starts", starts, num_tokens)
        for start, end, source, target in zip(starts, starts[1:], sources, targets, strict=False):
            if self.decode_only and end - start > 1:
                raise ValueError(f"batch.decode_only is set for a sequence of {end - start} tokens")
            if start < end:
                yield slice(start, end), source, target


def count_lanes(batch: StateBatch, programs_per_sequence: int, gpu: launching.Gpu) -> int:
    """How many sequences a grid takes at once. Each lane then goes on to further ones.

    A graph's batch may be nearly all empty sequences, too many to start large programs for.
    """
    return min(len(batch.sources), launching.ceil_div(8 * gpu.num_sms, programs_per_sequence))


@triton.jit
def span_of_sequences(
    lanes: tl.tensor, starts: tl.tensor, num_sequences: tl.tensor,
    SHORTEST: tl.constexpr, LONGEST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The range that holds all sequences of these lengths. `lanes` count from 0."""
    first, end = num_sequences, 0
    for base in range(0, num_sequences, lanes.shape[0]):
        sequences = base + lanes
        inside = sequences < num_sequences
        lengths = tl.load(starts + sequences + 1, inside, 0) - tl.load(
            starts + sequences, inside, 0
        )
        wanted = (lengths >= SHORTEST) & (lengths <= LONGEST)
        first = tl.minimum(first, tl.min(tl.where(wanted, sequences, num_sequences)))
        end = tl.maximum(end, tl.max(tl.where(wanted, sequences + 1, 0)))
    return first, end


@triton.jit
def sequence_of(tokens: tl.tensor, starts: tl.tensor, num_sequences: tl.tensor) -> tl.tensor:
    """By binary search. Padding gets `num_sequences`."""
    found, candidates = tokens * 0, num_sequences + 1
    while candidates > 1:
        half = candidates // 2
        found = tl.where(tl.load(starts + found + half) <= tokens, found + half, found)
        candidates -= half
    return found

"""A packed batch of sequences that each carry a state, and how kernels find their way in it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels import launching
from octavo_kernels.checks import check_starts, check_tensor
from octavo_kernels.language import prefetch, tl, triton

# For `do_not_specialize`: these vary from step to step, in value or in alignment.
BATCH_ARGUMENTS = [
    *("starts", "sources", "targets", "draft_counts", "accepted_counts"),
    *("num_sequences", "num_tokens", "longest"),
]
ANY_LENGTH = 2**31 - 1


class Drafts(NamedTuple):
    """Tokens that may be taken back, for speculative decoding. The tensors are int32 [sequences].

    The last `counts[i]` tokens of sequence i are drafts. Its target gets the state before them,
    and beside it a small record of each. The next step first replays the `accepted[i]` records of
    its source that turned out right. So only an empty sequence that accepts none touches nothing.
    """

    counts: Tensor
    accepted: Tensor
    most: int  # A sequence with drafts has at most this many, and one token before them.

    def check(self, name: str, num_seqs: int, device: torch.device, room: int) -> None:
        """A state has `room` for this many drafts."""
        check_tensor(f"{name}.counts", self.counts, (num_seqs,), torch.int32, device)
        check_tensor(f"{name}.accepted", self.accepted, (num_seqs,), torch.int32, device)
        if not 0 <= self.most <= room:
            raise ValueError(f"{name}.most must be from 0 to {room}, not {self.most}")


class DeferredWrites(NamedTuple):
    """Lets decoding skip most writes of a state. The tensors are int32 [sequences].

    Sequence i starts from its source's state and the first `num_records[i]` records beside it. If
    `defers[i]` is 1, it adds one more record and leaves the state as it is. It must then have one
    token, its source as its target, and room for the record. Otherwise its target gets the state.
    """

    defers: Tensor
    num_records: Tensor


class StateSpan(NamedTuple):
    """One sequence of a `StateBatch`, for the twins."""

    start: int
    first_draft: int
    end: int
    source: int
    target: int
    accepted: int

    def starting_state(self, states: Tensor) -> Tensor:
        """The state at `target`, set to what the sequence starts from."""
        state = states[self.target]
        if self.source < 0:
            state.zero_()
        elif self.source != self.target:
            state.copy_(states[self.source])
        return state


class StateBatch(NamedTuple):
    """Sequence i has the tokens from `starts[i]` to `starts[i + 1]`. The tensors are int32.

    It starts from the state at index `sources[i]`, or afresh if that is -1, and leaves its state
    at `targets[i]`. That may be its source, but no other sequence's source or target. An empty
    sequence touches nothing. Tokens after the last sequence are padding, with undefined results.
    """

    starts: Tensor  # [sequences + 1], from 0
    sources: Tensor
    targets: Tensor
    decode_only: bool = False  # promises that no sequence is longer than `decode_length`
    drafts: Drafts | None = None

    @property
    def decode_length(self) -> int:
        return 1 + self.drafts.most if self.drafts else 1

    def arguments(self) -> tuple[Tensor | None, ...]:
        return *self[:3], *(self.drafts[:2] if self.drafts else (None, None))

    def check(self, device: torch.device, room: int) -> None:
        """A state has `room` for this many drafts."""
        check_tensor("batch.sources", self.sources, (None,), torch.int32, device)
        shape = self.sources.shape
        check_tensor("batch.targets", self.targets, shape, torch.int32, device)
        check_tensor("batch.starts", self.starts, (len(self.sources) + 1,), torch.int32, device)
        if self.drafts:
            self.drafts.check("batch.drafts", len(self.sources), device, room)

    def spans(self, num_tokens: int, room: int, has_deferred: bool = False) -> Iterator[StateSpan]:
        """The sequences that touch a state. With `has_deferred`, the drafts are deferred tokens."""
        starts, sources, targets, counts, accepted_counts = (
            [0] * len(self.sources) if each is None else each.tolist() for each in self.arguments()
        )
        check_starts("batch.starts", starts, num_tokens)
        for start, end, source, target, count, accepted in zip(
            starts, starts[1:], sources, targets, counts, accepted_counts, strict=False
        ):
            length = end - start
            if self.decode_only and length > self.decode_length:
                raise ValueError(f"batch.decode_only is set for a sequence of {length} tokens")
            if count and has_deferred:
                if not (count == length == 1 and source == target and accepted < room):
                    raise ValueError("deferred.defers is set for a sequence that must be written")
            elif count and not 0 < count < length <= self.decode_length:
                raise ValueError(f"batch.drafts.counts holds {count} for {length} tokens")
            if not 0 <= accepted <= (0 if source < 0 else room):
                name = "deferred.num_records" if has_deferred else "batch.drafts.accepted"
                raise ValueError(f"{name} holds {accepted} for the source {source}")
            if length or accepted:
                yield StateSpan(start, end - count, end, source, target, accepted)


def sequences_at_once(batch: StateBatch, programs_per_sequence: int, gpu: launching.Gpu) -> int:
    """How many sequences a grid has programs for. Each program then loops over further ones.

    A graph's batch may be nearly all empty sequences, too many to start large programs for.
    """
    return min(len(batch.sources), launching.ceil_div(8 * gpu.num_sms, programs_per_sequence))


@triton.jit
def range_of_sequences(
    lanes: tl.tensor, starts: tl.tensor, accepted_counts: tl.tensor, num_sequences: tl.tensor,
    shortest: tl.tensor, longest: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The range that holds all sequences of these lengths, and all that accept drafts.

    `lanes` is an `arange` from 0. The caller makes it, because in Gluon it needs a layout.
    """
    first, end = num_sequences, 0
    for base in range(0, num_sequences, lanes.shape[0]):
        sequences = base + lanes
        inside = sequences < num_sequences
        ends = tl.load(starts + sequences + 1, inside, 0)
        lengths = ends - tl.load(starts + sequences, inside, 0)
        wanted = (lengths >= shortest) & (lengths <= longest)
        if accepted_counts is not None:
            wanted |= tl.load(accepted_counts + sequences, inside, 0) > 0
        first = tl.minimum(first, tl.min(tl.where(wanted, sequences, num_sequences)))
        end = tl.maximum(end, tl.max(tl.where(wanted, sequences + 1, 0)))
    return first, end


@triton.jit
def prefetch_state(
    lanes: tl.tensor, states: tl.tensor, state_stride: tl.tensor, sources: tl.tensor,
    sequence: tl.tensor, end: tl.tensor, size: tl.tensor,
) -> None:  # fmt: skip
    """Have L2 fetch `size` values of a sequence's state, unless the sequence is past the `end`.

    `lanes` is an `arange` from 0, and each warp's worth of it asks for one piece.
    """
    source = tl.load(sources + sequence, sequence < end, -1).to(tl.int64)
    piece = size // (lanes.shape[0] // 32)
    prefetch(
        states + source * state_stride + lanes // 32 * piece,
        tl.where((source >= 0) & (lanes % 32 == 0), piece, 0),
    )


@triton.jit
def count_of(counts: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """A sequence's drafts or accepted drafts, which are none in a batch without `Drafts`."""
    return 0 if counts is None else tl.load(counts + sequence)


@triton.jit
def stepped_tokens(starts: tl.tensor, sequence: tl.tensor, longest: tl.tensor) -> tl.tuple:
    """A sequence's first token, and how many a step kernel takes: none if more than `longest`."""
    start = tl.load(starts + sequence).to(tl.int64)
    length = (tl.load(starts + sequence + 1) - start).to(tl.int32)
    return start, tl.where(length <= longest, length, 0)


@triton.jit
def source_and_target(
    sources: tl.tensor, targets: tl.tensor, accepted_counts: tl.tensor, sequence: tl.tensor
) -> tl.tuple:
    """Kernels that follow the step kernel pass `accepted_counts`.

    It has replayed a sequence's accepted drafts into the target, so they go on from there.
    """
    source, target = tl.load(sources + sequence), tl.load(targets + sequence)
    if accepted_counts is not None:
        source = tl.where(tl.load(accepted_counts + sequence) > 0, target, source)
    return source.to(tl.int64), target.to(tl.int64)


@triton.jit
def sequence_of(tokens: tl.tensor, starts: tl.tensor, num_sequences: tl.tensor) -> tl.tensor:
    """By binary search. Padding gets `num_sequences`."""
    found, candidates = tokens * 0, num_sequences + 1
    while candidates > 1:
        half = candidates // 2
        found = tl.where(tl.load(starts + found + half) <= tokens, found + half, found)
        candidates -= half
    return found

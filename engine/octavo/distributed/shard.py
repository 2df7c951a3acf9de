"""Which part of a model one rank holds. One device is a single rank that holds it all."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from octavo.errors import StartupError

if TYPE_CHECKING:
    from torch import Tensor

    from octavo.distributed.group import Group


class CannotSplit(StartupError):
    """The message is a clause that says what does not divide."""


@dataclass(frozen=True)
class Split:
    """A size that the ranks divide. It multiplies and adds as the whole size would."""

    whole: int
    spans: tuple[range, ...]  # the indexes that this rank holds

    @property
    def held(self) -> int:
        return sum(map(len, self.spans))

    def of(self, tensor: Tensor) -> Tensor:
        """This rank's rows, as a view."""
        [span] = self.spans
        return tensor[span.start : span.stop]

    def __mul__(self, width: int) -> Split:
        """Each index stands for `width` in a row."""
        spans = (range(span.start * width, span.stop * width) for span in self.spans)
        return Split(self.whole * width, tuple(spans))

    def __add__(self, other: Split) -> Split:
        """The two side by side, each divided by itself."""
        spans = (range(self.whole + span.start, self.whole + span.stop) for span in other.spans)
        return Split(self.whole + other.whole, (*self.spans, *spans))


Width = int | Split  # every rank holds the whole of an int


def held(width: Width) -> int:
    return width.held if isinstance(width, Split) else width


def whole(width: Width) -> int:
    return width.whole if isinstance(width, Split) else width


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    num_ranks: int = 1
    group: Group | None = None  # None where there is nobody to talk to

    def evenly(self, count: int, what: str = "attention heads") -> Split:
        each, left_over = divmod(count, self.num_ranks)
        if left_over:
            raise CannotSplit(f"its {count} {what} do not divide evenly")
        return Split(count, (range(self.rank * each, (self.rank + 1) * each),))

    def key_heads(self, count: int) -> Split:
        """If there are fewer than ranks, those whose queries read one head each hold a copy."""
        if self.num_ranks % count:
            return self.evenly(count, "key heads")
        head = self.rank // (self.num_ranks // count)
        return Split(count, (range(head, head + 1),))

    def in_runs(self, count: int, run: int, what: str) -> Split:
        """Whole runs of `run` indexes for each rank, the first ranks taking any left over."""
        each, left_over = divmod(-(-count // run), self.num_ranks)
        if not each:
            raise CannotSplit(f"its {count} {what} are too few")
        start, stop = (rank * each + min(rank, left_over) for rank in (self.rank, self.rank + 1))
        return Split(count, (range(start * run, min(stop * run, count)),))

    def adds_bias(self, inputs: Width) -> bool:
        """Where the ranks' results are summed, only the first may have the bias in it."""
        return self.rank == 0 or not isinstance(inputs, Split)


ALONE = Shard()
